"""The agent that `improve` uses by default. It follows a script, and spends its time as an engineer would.

1. A job of a few steps measures the machine's speed.
2. If there is time for several full runs, two short trials choose the learning rate.
3. One main run gets the steps that it can use, or else all the time there is.
4. If that run fails or collapses to one answer, it is repeated at a lower learning rate.
5. If the main run took all its steps, any time that is left goes to GRPO after supervised training, or to variations
   of a GRPO job.
6. The job with the best dev score is submitted. A later job must beat the main run in order to replace it.
"""

import functools
import itertools
import json
import statistics
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trainwright import (
    Episode,
    InfrastructureFault,
    Message,
    Profile,
    Task,
    Tool,
    ToolCall,
    Turn,
    read_answers,
    read_json_lines,
)
from trainwright.commands import format_duration
from trainwright_improve.explanation import collapsed_answer
from trainwright_improve.job_design import JobDesign, StageKeys
from trainwright_improve.journal import Journal
from trainwright_improve.scoring_time import ScoringTime

PROFILE = Profile(name="planner", scripted=True)

_T = TypeVar("_T")
_Script = Generator[ToolCall, str, _T]
"""A generator that yields each tool call, and is sent the tool's reply."""

_MAIN_RUN = "main run"
_SPEED_TEST_STEPS = {"sft": 5, "grpo": 2}
_SPEED_TEST_SHARE = 0.1
_FEWEST_SECONDS_FOR_A_SPEED_TEST = 90
_FEWEST_SECONDS_FOR_ANOTHER_JOB = 30
_SECONDS_TO_START_A_JOB = 10
_SHARE_PLANNED = 0.95
"""The share of the available time that a stage's steps are planned to take."""
_TRIAL_LENGTH = 0.25
_RUNS_NEEDED_FOR_TRIALS = 3
_LOWER_RATE = 1 / 3
_GRPO_VARIATIONS = (("learning_rate", _LOWER_RATE), ("learning_rate", 3), ("temperature", 1.3))


@dataclass(frozen=True)
class _Run:
    """An experiment that has ended. Its `dev_score` is None if it failed."""

    number: int
    stages: list[StageKeys]
    dev_score: float | None
    seconds: float
    needs_lower_rate: bool
    was_cut_short: bool = False
    """Whether the time ran out before the last step."""


class Planner:
    """A policy for one episode. `record` returns that episode's current record, and `say` tells the user the plan."""

    profile = PROFILE

    def __init__(
        self,
        task: Task,
        design: JobDesign,
        journal: Journal,
        scoring: ScoringTime,
        record: Callable[[], Episode],
        say: Callable[[str], None],
    ) -> None:
        self._task = task
        self._design = design
        self._journal = journal
        self._scoring = scoring
        self._record = record
        self._say = say
        self._seconds_a_step: float | None = None
        self._jobs_left = task.max_jobs
        self._tokens_left = task.token_budget
        self._script = self._plan()
        self._started = False

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        try:
            call = self._script.send(messages[-1]["content"]) if self._started else next(self._script)
        except StopIteration:
            return Turn("The plan has ended.")
        self._started = True
        return Turn(calls=(call,))

    def _plan(self) -> _Script[None]:
        for path, content in self._design.files.items():
            yield ToolCall("write_file", {"path": path, "content": content})
        stage = self._design.main_stage
        if self._task.max_jobs == 1:  # Such a task has no experiments.
            yield from self._write_job(_MAIN_RUN, lambda: self._main_run(stage))
            yield ToolCall("submit_job")
            return

        speed_test = yield from self._run("speed test", self._speed_test)
        usual = yield from self._run("first trial", self._first_trial)
        lower = None
        if usual:
            lower = yield from self._run("second trial", lambda: [_scaled(usual.stages[0], _LOWER_RATE)])
            if lower and _score(lower) > _score(usual):
                stage = _scaled(stage, _LOWER_RATE)

        main = yield from self._run(_MAIN_RUN, lambda: self._main_run(stage))
        runs = [main]
        if main and main.needs_lower_rate:
            main = yield from self._run("run at a lower rate", lambda: self._retry(stage))
            runs.append(main)
        if main and main.dev_score is not None and main.dev_score < 1 and not main.was_cut_short:
            runs += yield from self._use_remaining_time(main)

        # `max` takes the first of equal scores, so a short or a later job wins only if it is better.
        finished = [run for run in (*runs, usual, lower, speed_test) if run]
        yield ToolCall("submit_job", {"experiment": max(finished, key=_score).number} if finished else {})

    def _use_remaining_time(self, main: _Run) -> _Script[list[_Run | None]]:
        if self._design.is_supervised:
            return [(yield from self._run("main run followed by GRPO", lambda: self._with_grpo(main)))]
        runs = []
        for key, factor in _GRPO_VARIATIONS:
            stage = self._design.within_limits(_scaled(main.stages[0], factor, key))
            if stage != main.stages[0]:
                name = f"run with {key} = {stage[key]:g}"
                runs.append((yield from self._run(name, functools.partial(self._variation, main, stage))))
        return runs

    # Each of these methods returns the stages of one job, or no stages if the job is not worth its time.

    def _speed_test(self) -> list[StageKeys]:
        stage, seconds = self._design.main_stage, self._seconds_for_training()
        if self._jobs_left < 3 or seconds < _FEWEST_SECONDS_FOR_A_SPEED_TEST or self._record().simulated:
            return []
        return self._fitted(stage, _SPEED_TEST_STEPS[stage["method"]], _SPEED_TEST_SHARE * seconds)

    def _first_trial(self) -> list[StageKeys]:
        if not self._design.is_supervised or not self._seconds_a_step or self._jobs_left < 4:
            return []
        steps = min(self._design.useful_steps(), self._task.limits.max_steps)
        run_seconds = steps * self._seconds_a_step + self._scoring.seconds_for(self._task.eval_items)
        if self._seconds_for_training() < _RUNS_NEEDED_FOR_TRIALS * run_seconds or self._task.compute_tokens:
            return []
        return self._fitted(self._design.main_stage, int(_TRIAL_LENGTH * steps), run_seconds / 2)

    def _main_run(self, stage: StageKeys) -> list[StageKeys]:
        knows_when_to_stop = self._seconds_a_step or (self._design.is_supervised and self._design.can_limit_time(stage))
        steps = self._design.useful_steps() if knows_when_to_stop else stage["steps"]
        return self._fitted(stage, steps, self._seconds_for_training())

    def _retry(self, stage: StageKeys) -> list[StageKeys]:
        if self._seconds_for_training() < _FEWEST_SECONDS_FOR_ANOTHER_JOB:
            return []
        return self._main_run(_scaled(stage, _LOWER_RATE))

    def _with_grpo(self, main: _Run) -> list[StageKeys]:
        stage, (supervised,) = self._design.grpo_after_sft(), main.stages
        seconds = self._seconds_for_training() - (0 if self._design.reuses_stages else main.seconds)
        seconds = min(seconds, _SHARE_PLANNED * self._task.limits.train_seconds - main.seconds)
        if stage is None or seconds < _FEWEST_SECONDS_FOR_ANOTHER_JOB:
            return []
        limits = self._task.limits
        tokens = self._tokens_left - limits.most_tokens(supervised["steps"], supervised["batch_size"])
        affordable = tokens // limits.most_tokens(1, stage["batch_size"])
        steps = min(stage["steps"], limits.max_steps - supervised["steps"], affordable)
        return [supervised, self._design.guarded(stage | {"steps": steps}, seconds)] if steps > 0 else []

    def _variation(self, main: _Run, stage: StageKeys) -> list[StageKeys]:
        seconds = self._seconds_for_training()
        return self._fitted(stage, stage["steps"], seconds) if seconds > main.seconds else []

    def _fitted(self, stage: StageKeys, steps: int, seconds: float) -> list[StageKeys]:
        """Return a stage with as many of these steps as the time, the task's limits and the compute budget allow."""
        limits = self._task.limits
        seconds = min(seconds, _SHARE_PLANNED * limits.train_seconds)
        steps = min(steps, limits.max_steps, self._tokens_left // limits.most_tokens(1, stage["batch_size"]))
        if self._seconds_a_step and not self._design.can_limit_time(stage):
            steps = min(steps, int(_SHARE_PLANNED * seconds / self._seconds_a_step))
        return [self._design.guarded(stage | {"steps": max(1, steps)}, seconds)]

    def _seconds_for_training(self) -> float:
        """Return how long one more job may train, so that its dev score and the final scores are still in time."""
        items = self._task.eval_items
        scoring_seconds = self._scoring.seconds_for(items) + self._scoring.final_seconds(items)
        return self._journal.seconds_to_plan_with - scoring_seconds - _SECONDS_TO_START_A_JOB

    # These methods carry the decisions out.

    def _write_job(self, name: str, decide: Callable[[], list[StageKeys]]) -> _Script[list[StageKeys]]:
        stages = self._journal.decide(name, lambda: decide() if self._jobs_left else [])
        if stages:
            self._say(f"{name}: {self._describe(stages[-1])}")
            yield ToolCall("write_file", {"path": "job.toml", "content": self._design.job_toml(stages)})
        return stages

    def _run(self, name: str, decide: Callable[[], list[StageKeys]]) -> _Script[_Run | None]:
        """Run a job as an experiment and wait for it. Returns None if it was not run."""
        stages = yield from self._write_job(name, decide)
        if not stages:
            return None
        reply = yield ToolCall("run_experiment")
        if not reply.startswith("{"):
            self._say(f"{name} was not run. {reply}")
            return None
        number = json.loads(reply)["experiment"]
        remaining = json.loads((yield ToolCall("get_results", {"experiment": number})))
        self._jobs_left, self._tokens_left = remaining["jobs_left"], remaining["tokens_left"]
        return self._learn_from(name, number, stages)

    def _learn_from(self, name: str, number: int, stages: list[StageKeys]) -> _Run | None:
        record = self._record()
        result, folder = record.experiments[number - 1].result, Path(record.path, "experiments", str(number))
        assert result, "get_results waits for the experiment"
        if result.fault:
            self._say(f"{name} failed: {result.fault.message}")
            if result.fault.kind == "infrastructure" and name == _MAIN_RUN:
                # A model from the speed test must not pass for the result. The same command will try this job again.
                raise InfrastructureFault(result.fault.message)
            if not result.fault.is_the_agents:
                return None
            return _Run(number, stages, None, 0.0, needs_lower_rate=result.fault.kind == "job")
        self._say(f"{name}: dev score {result.mean:.3f}")
        self._scoring.observe(result)
        if result.simulated:
            return _Run(number, stages, result.mean, 0.0, needs_lower_rate=False)
        ends = [line["seconds"] for line in read_json_lines(folder / "metrics.jsonl") if "seconds" in line]
        if len(stages) == 1 and len(ends) > 1:  # The first step is left out, because it includes one-time work.
            self._seconds_a_step = statistics.fmean(end - start for start, end in itertools.pairwise(ends))
        collapsed = collapsed_answer(read_answers(folder, "dev")) is not None
        seconds = result.trained.seconds if result.trained else 0.0
        was_cut_short = len(ends) < sum(stage["steps"] for stage in stages)
        return _Run(number, stages, result.mean, seconds, collapsed, was_cut_short)

    def _describe(self, stage: StageKeys) -> str:
        text = f"{stage['method']} at a learning rate of {stage['learning_rate']:g}"
        speed = self._seconds_a_step if stage["method"] == self._design.main_stage["method"] else None
        limit = stage.get("max_seconds")
        if speed and limit and stage["steps"] * speed > limit:
            expected = stage | {"steps": int(limit / speed)}
            epochs = self._design.describe_epochs(expected)
            steps = f"about {expected['steps']} of its {stage['steps']} steps{epochs}"
            return f"{text}, for {format_duration(limit)}, which is time for {steps}"
        text += f", for {stage['steps']} steps{self._design.describe_epochs(stage)}"
        if speed:
            return f"{text}, which take about {format_duration(stage['steps'] * speed)}"
        return f"{text} or at most {format_duration(limit)}" if limit else text


def _scaled(stage: StageKeys, factor: float, key: str = "learning_rate") -> StageKeys:
    return stage | {key: float(f"{stage[key] * factor:.3g}")}


def _score(run: _Run) -> float:
    return -1.0 if run.dev_score is None else run.dev_score
