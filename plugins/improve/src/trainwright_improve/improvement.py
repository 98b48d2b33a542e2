"""Runs one episode of experiments within a limit of time and money, in order to keep the model that it produces."""

import asyncio
import functools
import itertools
import math
import time
from pathlib import Path
from typing import Any

from trainwright import (
    BudgetSettings,
    ConfigError,
    Engine,
    Episode,
    Evaluation,
    InfrastructureFault,
    OverBudget,
    Policy,
    Progress,
    Task,
    TrainwrightError,
    digest,
    profile_of,
    read_answers,
    wilson_interval,
)
from trainwright.commands import format_duration
from trainwright_improve.explanation import collapsed_answer, explain
from trainwright_improve.job_design import JobDesign
from trainwright_improve.journal import Journal
from trainwright_improve.planner import Planner
from trainwright_improve.result import Improvement, OfficialScore
from trainwright_improve.scoring_time import SAMPLE_ITEMS, ScoringTime

DEFAULT_MINUTES = 30.0
MAX_MINUTES = 10_080
DEFAULT_MAX_JOBS = 4
"""The number of jobs that an agent may train if the task itself allows no experiments."""
PLANNER_MAX_JOBS = 6
"""The same for the planner, most of whose jobs are short."""


async def improve(
    engine: Engine,
    task: Task,
    *,
    budget_usd: float | None = None,
    max_jobs: int | None = None,
    minutes: float | None = None,
) -> dict[str, Any]:
    """Train the best model for a task that the time allows, and return the JSON object that `improve --json` prints.

    The jobs are designed by a scripted planner, unless the engine's settings name an agent. If a call is interrupted,
    call it again with the same arguments and settings to resume it. If it had finished, it returns the stored result.

    `minutes` bounds the call, and defaults to 30. `budget_usd` caps everything that the call spends, and defaults to
    `budget.episode_usd`. `max_jobs` defaults to the task's own value if the task allows experiments. Raises OverBudget
    if the money runs out before a model is scored, TrainwrightError if the time does, and InfrastructureFault if a
    machine or an endpoint fails.
    """
    return (await improve_model(engine, task, budget_usd, max_jobs, minutes, time.monotonic())).as_json()


async def improve_model(
    engine: Engine, task: Task, budget_usd: float | None, max_jobs: int | None, minutes: float | None, began: float
) -> Improvement:
    """Do the work of `improve`, and return the typed result. The minutes count from `began`, a monotonic time."""
    if minutes is not None and not 0 < minutes <= MAX_MINUTES:
        raise ConfigError(f"minutes must be above 0 and at most {MAX_MINUTES}, not {minutes:g}")
    budget = _capped_budget(engine, budget_usd)
    budget_usd = budget.episode_usd
    if not max_jobs and task.max_jobs > 1:
        max_jobs = task.max_jobs
    async with engine.variant(budget=budget) as capped:
        call = _Call(capped, task, budget_usd, max_jobs, 60 * (minutes or DEFAULT_MINUTES), began)
        try:
            improvement = await call.run()
        finally:
            call.journal.save()
    improvement.save(engine.home.path)
    return improvement


class _Call:
    """One call of `improve`. Everything that it asks for is stored under a key, so a second call resumes it."""

    def __init__(
        self, engine: Engine, task: Task, budget_usd: float, max_jobs: int | None, seconds: float, began: float
    ) -> None:
        settings = engine.settings
        self._engine = engine
        self._budget_usd = budget_usd
        self._uses_planner = settings.agent.type == "reference" and settings.source(("agent", "type")) == "default"
        self._released_task = task.model_copy(update={"max_jobs": max_jobs or DEFAULT_MAX_JOBS})
        max_jobs = max_jobs or (PLANNER_MAX_JOBS if self._uses_planner else DEFAULT_MAX_JOBS)
        self._task = _with_time_limit(engine, task, seconds).model_copy(update={"max_jobs": max_jobs})
        self._family = engine.family(task)
        test_items = self._family.split("test", task.eval_items) if self._family.has_official_test else None
        self._scoring = ScoringTime(seconds, len(test_items or ()))
        self._warnings: list[str] = []

        # The plan is the same under another budget or on another split, so such a call trains nothing again.
        tables = settings.model_dump(mode="json", include={"seed", "agent", "episode", "reward", "inner", "evaluator"})
        self._plan_key = digest(self._task.model_dump(), tables, settings.provider.type, self._uses_planner, seconds)
        self.journal = Journal(engine.home.path / "improve" / f"{self._plan_key[:32]}.json", seconds, began)

    async def run(self) -> Improvement:
        try:
            async with asyncio.timeout(self.journal.seconds_to_deadline):
                baseline_keys, untrained_test = await self._score_untrained_models()
        except OverBudget:
            raise OverBudget(f"${self._budget_usd:g} does not cover scoring the base model: raise the budget") from None
        except TimeoutError:
            raise self._out_of_time("the untrained model was scored") from None

        key = self._episode_key(digest("improve", self._plan_key, baseline_keys, self._budget_usd))
        key = self._key_of_unfinished_episode(digest(baseline_keys), key)
        earlier = self._engine.episode_with_key(key) or self._episode_of_release_0_1(baseline_keys)
        was_finished = earlier is not None and earlier.reward is not None
        episode = await self._play(key, earlier)
        self._raise_unless_scored(episode)
        if episode.status != "completed":
            return Improvement(episode, warnings=tuple(self._warnings))
        if Improvement(episode).improved and not episode.simulated:
            episode.weights_folder()  # This raises if the weights of a stored result are gone.
        self._scoring.observe(episode.result)
        trained_test = await self._score_test(episode, without_limit=was_finished) if untrained_test else None
        return self._explained(episode, trained_test, untrained_test)

    async def _score_untrained_models(self) -> tuple[list[str], Evaluation | None]:
        """Measure the speed of scoring, size the splits to it, and return the baselines' keys and the test result."""
        engine, scoring, model = self._engine, self._scoring, self._task.models[0]
        wanted = self._task.eval_items
        if wanted > SAMPLE_ITEMS and not _is_simulated(engine):
            scoring.observe((await engine.score_base_model(self._task, model, "dev", max_items=SAMPLE_ITEMS)).result)
        models = len(self._task.models)
        items = self.journal.decide("eval_items", lambda: scoring.affordable_eval_items(wanted, models))
        if items < wanted:
            self._warn(f"Scoring is slow here, so the dev and hidden scores use {items} items, and not {wanted}.")
            self._task = self._task.model_copy(update={"eval_items": items})

        keys = [baseline.key for baseline in await engine.baselines(self._task)]
        scoring.observe((await engine.score_base_model(self._task, model, engine.settings.eval.split)).result)
        if not scoring.test_items:
            return keys, None
        count = self.journal.decide("untrained test items", scoring.affordable_untrained_test_items)
        untrained = await engine.score_base_model(self._task, model, "test", max_items=count)
        scoring.observe(untrained.result)
        return keys, untrained

    def _episode_key(self, first_key: str) -> str:
        """Return the key of this call's episode, skipping those whose time ran out before any job had finished."""
        for attempt in itertools.count():
            key = digest(first_key, attempt)
            earlier = self._engine.episode_with_key(self.journal.recall(f"episode {key}") or key)
            if earlier is None or not _ran_out_of_time(earlier):
                break
        return key

    def _key_of_unfinished_episode(self, baselines: str, key: str) -> str:
        """Continue an episode that another budget began and did not finish, so that its agent is not paid again."""
        latest_key = self.journal.recall(f"latest episode {baselines}")
        latest = self._engine.episode_with_key(latest_key) if latest_key else None
        if latest_key and latest and latest.reward is None and self._engine.episode_with_key(key) is None:
            self.journal.note(f"episode {key}", latest_key)
        key = self.journal.recall(f"episode {key}") or key
        self.journal.note(f"latest episode {baselines}", key)
        return key

    def _episode_of_release_0_1(self, baseline_keys: list[str]) -> Episode | None:
        """Find the episode that version 0.1.0 stored for the same call, so that it is not paid for again."""
        if self.journal.seconds != 60 * DEFAULT_MINUTES:
            return None
        settings = self._engine.settings
        agent = profile_of(self._engine.policy(self._released_task, settings.seed)).model_dump()
        tables = settings.model_dump(mode="json", include={"seed", "agent", "episode", "reward", "inner"})
        key = digest("improve", self._released_task.model_dump(), agent, baseline_keys, tables, self._budget_usd)
        episode = self._engine.episode_with_key(key)
        if episode:
            self._task, self._uses_planner = episode.task, False
        return episode

    async def _play(self, key: str, earlier: Episode | None) -> Episode:
        task, scoring = self._task, self._scoring
        # The planner keeps time for the test split itself, once it knows how fast a trained model answers.
        kept = scoring.seconds_for(task.eval_items) if self._uses_planner else scoring.final_seconds(task.eval_items)
        seconds = self.journal.seconds_to_deadline - kept
        if seconds <= 0 and not (earlier and earlier.passed):
            raise self._out_of_time("a job could start")
        limits = self._engine.settings.episode.model_copy(update={"submit_best": True, "max_seconds": max(1, seconds)})
        async with self._engine.variant(episode=limits) as engine:
            engine.on_progress = functools.partial(self._watch_progress, time.monotonic() + seconds, set())
            policy = await self._policy(engine, key)
            if earlier:
                return await engine.resume_episode(earlier.id, policy)
            return await engine.run_episode(task, policy, engine.settings.seed, key=key)

    async def _policy(self, engine: Engine, key: str) -> Policy:
        if not self._uses_planner:
            return engine.policy(self._task, engine.settings.seed)

        def record() -> Episode:
            episode = engine.episode_with_key(key)
            assert episode, "the planner acts only in a stored episode"
            return episode

        design = await JobDesign.choose(engine, self._task)
        return Planner(self._task, design, self.journal, self._scoring, record, self._say)

    def _watch_progress(self, deadline: float, warned: set[str], episode: str, progress: Progress) -> None:
        """Pass progress on, and warn once about each job that is on course to be stopped before it ends."""
        if self._uses_planner and progress.stage == "agent" and progress.step != 1:
            return  # The planner explains its own decisions, so its later turns are no news.
        self._engine.on_progress(episode, progress)
        if not progress.stage.endswith("training") or not progress.step or not progress.steps or progress.step < 2:
            return
        seconds_left = progress.seconds_left or 0.0
        if seconds_left > deadline - time.monotonic() and not progress.warning and progress.stage not in warned:
            warned.add(progress.stage)
            self._say(
                f"warning: this job needs about {format_duration(seconds_left)} more, and will be stopped before that. "
                "Raise --minutes"
            )

    def _raise_unless_scored(self, episode: Episode) -> None:
        if episode.status == "over_budget":
            advice = "Raise the budget and run the command again. Finished jobs will be reused"
            raise OverBudget(f"${self._budget_usd:g} ran out before a model was scored. {advice}")
        if episode.reward is None:
            raise InfrastructureFault(f"{episode.error}. Run the same command to resume. Finished jobs will be reused")
        if _ran_out_of_time(episode):
            raise self._out_of_time("any job finished")
        if episode.stop_reason == "time_limit":
            self._warnings.append("The time ran out, so the best of the jobs that had finished was chosen.")

    async def _score_test(self, episode: Episode, *, without_limit: bool) -> Evaluation | None:
        """Score the chosen model on the test split. A call that has nothing else left to do takes the time it needs."""
        expected = self._scoring.test_items * self._scoring.seconds_an_item
        seconds = math.inf if without_limit else self.journal.seconds_to_deadline
        try:
            if expected / 2 < seconds:
                async with asyncio.timeout(None if without_limit else seconds):
                    return await self._engine.score_episode(episode, "test")
        except TimeoutError:
            pass
        except OverBudget:
            self._warnings.append("The budget did not cover the test split. Raise it, and run the command again.")
            return None
        self._warnings.append(
            f"There was no time to score the {self._scoring.test_items} test items, which takes about "
            f"{format_duration(expected)}. Run the same command again, and it will do only that."
        )
        return None

    def _explained(self, episode: Episode, trained: Evaluation | None, untrained: Evaluation | None) -> Improvement:
        test, split = None, str(episode.split)
        answers = read_answers(Path(episode.path), episode.split)
        if trained and untrained:
            scores, before = trained.result.scores or (), untrained.result.scores or ()
            test = OfficialScore(
                sum(scores) / len(scores), wilson_interval(scores), len(scores), sum(before) / len(before), len(before)
            )
            split, answers = "test", trained.answers
        if collapse := collapsed_answer(answers):
            given = "no answer" if collapse[0] is None else f"the answer {collapse[0][:60]!r}"
            self._warnings.append(
                f"The model has collapsed: it gives {given} to {collapse[1]:.0%} of the {split} items. "
                "Give it more minutes or more rows, and check that the answers depend on the questions."
            )
        explanation = explain(self._family, split, answers) if answers else None
        return Improvement(episode, test, explanation, tuple(self._warnings))

    def _out_of_time(self, what: str) -> TrainwrightError:
        return TrainwrightError(
            f"{self.journal.seconds / 60:g} minutes ran out before {what}. "
            "Raise --minutes, or run the same command to continue from here"
        )

    def _say(self, text: str) -> None:
        self._engine.on_progress("", Progress(stage=text))

    def _warn(self, text: str) -> None:
        self._say(text)
        self._warnings.append(text)


def _ran_out_of_time(episode: Episode) -> bool:
    return episode.stop_reason == "time_limit" and episode.reward is not None and not episode.passed


def _is_simulated(engine: Engine) -> bool:
    return bool(engine.registry.get("provider", engine.settings.provider.type).simulated)


def _with_time_limit(engine: Engine, task: Task, seconds: float) -> Task:
    """Let a job train for as long as the call may take. A shorter limit that the task file sets still holds."""
    if _is_simulated(engine):
        return task
    level = engine.family(task).levels[task.level]
    if task.limits.train_seconds != level.limits.train_seconds:
        seconds = min(seconds, task.limits.train_seconds)
    return task.model_copy(update={"limits": task.limits.model_copy(update={"train_seconds": seconds})})


def _capped_budget(engine: Engine, usd: float | None) -> BudgetSettings:
    """Return caps that allow `usd` of further spending, or by default `budget.episode_usd`.

    An episode's cap leaves out baselines and idle pods, so the cap on the whole home is lowered too.
    """
    budget, ledger = engine.settings.budget, engine.home.ledger
    if usd is None and budget.total_usd is None:  # The user has set no cap, so an agent without prices may work.
        budget = budget.model_copy(update={"unknown_costs": "allow"})
    usd = budget.episode_usd if usd is None else usd
    spent = ledger.total_usd(simulated=True) if _is_simulated(engine) else ledger.total_usd() + ledger.assumed_usd()
    total_usd = spent + usd if budget.total_usd is None else min(spent + usd, budget.total_usd)
    return budget.model_copy(update={"episode_usd": usd, "total_usd": total_usd})
