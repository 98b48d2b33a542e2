"""The conformance suites for reward terms, agents, outer trainers and commands."""

import asyncio
import math
from typing import Any, ClassVar

import pytest
from click.testing import CliRunner

from trainwright.episodes.agent import profile_of
from trainwright.jobs.problem import Problem
from trainwright.jobs.result import Fault, Result, Trained
from trainwright.jobs.settings import JobSettings
from trainwright.records.episode import Baseline, Episode, Profile
from trainwright.tasks.task import Model, Task
from trainwright.testing.suite import Suite

_ITEMS = 100


def record(
    post: float | None, *, pre: float = 0.4, attempts: int = 1, seconds: float = 900, tokens: int = 50_000
) -> Episode:
    """Return a made-up episode for testing a reward term. Its task has 100 items and a time limit of 1800 s.

    `pre` and `post` are the mean scores before and after training. If `post` is None, the job failed. The last of the
    `attempts` passed validation. `seconds` and `tokens` are what the training took.
    """

    def scores(mean: float) -> tuple[float, ...]:
        correct_items = round(_ITEMS * mean)
        return tuple(1.0 if index < correct_items else 0.0 for index in range(_ITEMS))

    model = Model(name="toy", dialect="compact")
    task = Task(family="toy", level="tiny", description="", models=(model,), eval_items=_ITEMS)
    baseline = Baseline(
        key="", model=model, task=task.name, evaluator={}, scores=scores(pre), hardware=None, simulated=True
    )
    if post is None:
        result = Result(fault=Fault(kind="job", message="the loss is NaN"))
    else:
        result = Result(scores=scores(post), trained=Trained(seconds=seconds, tokens=tokens))
    refused_attempts = [(Problem(code="syntax", message="invalid syntax"),) for _ in range(attempts - 1)]
    return Episode(
        id="example",
        started="",
        task=task,
        agent=Profile(name="toy"),
        seed=0,
        status="job_failed" if post is None else "completed",
        turns=attempts + 2,
        submissions=(*refused_attempts, ()),
        settings=JobSettings(base_model=model.name),
        baselines=(baseline,),
        result=result,
        simulated=True,
    )


_UNTRAINED = {"settings": None, "result": None}
_RECORDS = {
    "gain": record(0.9),
    "loss": record(0.0, attempts=3),
    "instant": record(0.4, seconds=0, tokens=0),
    "unpriced": record(0.5).model_copy(update={"cost_usd": None}),
    "job_failed": record(None),
    "invalid": record(None, attempts=3).model_copy(update={"status": "invalid", **_UNTRAINED}),
    "no_submission": record(None).model_copy(
        update={"status": "no_submission", "submissions": (), "turns": 0, **_UNTRAINED}
    ),
}


class RewardSuite(Suite):
    """Tests a reward term."""

    kind = "reward"

    @pytest.mark.parametrize("case", _RECORDS)
    def test_it_is_a_finite_and_pure_function_of_the_stored_record(self, case: str) -> None:
        term, episode = self.build(), _RECORDS[case]
        stored = episode.model_dump_json()
        value = term.score(episode)
        assert isinstance(value, int | float) and math.isfinite(value)
        for other in _RECORDS.values():  # A term that remembers other episodes would now give another value.
            term.score(other)
        assert term.score(Episode.model_validate_json(stored)) == self.build().score(episode) == value
        assert episode.model_dump_json() == stored

    def test_it_describes_itself_to_the_agent(self) -> None:
        for full in (False, True):
            assert self.build().describe(full=full).strip() not in ("", self.plugin.name)


class AgentSuite(Suite):
    """Tests an agent by letting it play the toy task."""

    kind = "agent"

    def test_two_episodes_at_once_are_scored_and_labelled(self) -> None:
        async def check() -> None:
            async with self.engine(agent=self.table()) as engine:
                policies = [engine.policy(engine.task(), seed) for seed in range(2)]
                episodes = await asyncio.gather(*(engine.run_episode(engine.task(), policy, 0) for policy in policies))
            assert policies[0] is not policies[1]
            assert [episode.error for episode in episodes if episode.reward is None] == []
            profile = profile_of(policies[0])
            assert profile.name == self.plugin.name
            # An agent that is a model must name that model and count its tokens.
            assert profile.scripted or (profile.model and all(episode.input_tokens for episode in episodes))

        asyncio.run(check())


class OuterTrainerSuite(Suite):
    """Tests an outer trainer by running it on the toy task, with simulated jobs."""

    kind = "outer_trainer"

    def train(self, steps: int, resume: str | None = None) -> tuple[dict[str, Any], dict[str, Episode]]:
        """Train up to step `steps`, and return the run's summary and all of the home's episodes by id."""

        async def run() -> tuple[dict[str, Any], dict[str, Episode]]:
            async with self.engine(outer={**self.table(), "steps": steps}) as engine:
                await engine.baselines(engine.task())
                summary = await engine.train(resume)
                return summary, {episode.id: episode for episode in engine.home.episodes.matching()}

        return asyncio.run(run())

    def test_each_step_is_recorded_with_the_engines_episodes_and_a_checkpoint(self) -> None:
        run, episodes = self.train(2)
        assert [step["step"] for step in run["steps"]] == [1, 2]
        for step in run["steps"]:
            assert step["episode_ids"] and all(episodes[id].run == run["id"] for id in step["episode_ids"])
        assert run["steps"][-1]["checkpoint"], "the last step has no checkpoint"
        assert (self.folder / "home/training" / run["id"] / run["steps"][-1]["checkpoint"]).exists()

    def test_resuming_repeats_no_finished_step(self) -> None:
        first, episodes_before = self.train(1)
        assert self.train(1, first["id"]) == (first, episodes_before)
        resumed, episodes_after = self.train(2, first["id"])
        assert (resumed["steps"][0], len(resumed["steps"])) == (first["steps"][0], 2)
        assert set(resumed["steps"][1]["episode_ids"]) == episodes_after.keys() - episodes_before.keys()


class CommandSuite(Suite):
    """Tests a command. Set `plugin` to the click command."""

    kind: ClassVar[str] = "command"

    def test_it_has_help(self) -> None:
        assert self.plugin.help
        assert CliRunner().invoke(self.plugin, ["--help"]).exit_code == 0
