"""The `Training` object, through which an inner trainer reaches a job's environment and reports its steps."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainwright.carried import JOURNAL
from trainwright.errors import TrainwrightError
from trainwright.jobs.call_formats import translate_demonstration, with_call_format
from trainwright.jobs.checkpoints import JobCheckpoints, TrainingHistory
from trainwright.jobs.recipe import Recipe, plan_of, recipe_of_stage
from trainwright.jobs.settings import GrpoStage, Stage
from trainwright.json_lines import JsonLinesReader
from trainwright.rollout.call_formats import CallFormat, QwenJson
from trainwright.rollout.concurrency import run_blocking
from trainwright.rollout.demonstrations import Demonstration, Demonstrations
from trainwright.rollout.environment import Environment, Scored
from trainwright.rollout.messages import Policy
from trainwright.sandbox.errors import SandboxUnavailable
from trainwright.sandbox.host import as_fault
from trainwright.tasks.family import Item
from trainwright.tasks.splits import fingerprint
from trainwright.tasks.task import GRPO


@dataclass(frozen=True)
class TrainingContext:
    """What the runner provides for one training. Trainers do not create or use this directly."""

    environment: Environment
    scratch: Path
    logs: Path
    unsafe_no_sandbox: bool
    on_step: Callable[[dict[str, Any]], None]
    """Is given each step's line of metrics.jsonl."""
    off_the_clock: Callable[[], AbstractContextManager[None]]
    methods: Mapping[str, type[Stage]] = field(default_factory=lambda: {GRPO: GrpoStage})
    checkpoints: JobCheckpoints | None = None
    call_format: CallFormat = field(default_factory=QwenJson)


class Training:
    """One job that is being trained. This object is the trainer's only way to the agent's code.

    A trainer that works in this process calls `items`, `play` and `report`, or `demonstrations` and `record`. A trainer
    that launches another program calls `carry`, and then `read_journal` and `record` while that program runs.
    """

    def __init__(self, recipe: Recipe, bench: TrainingContext) -> None:
        self.recipe = recipe
        self.settings = recipe.settings
        self.model = recipe.model
        self.limits = recipe.limits
        self.seed = recipe.seed
        self.scratch = bench.scratch
        """An empty folder, which is deleted afterwards."""
        self.logs = bench.logs
        """A folder whose files come back with the result. It does not exist yet."""
        self.checkpoint = bench.checkpoints.restored if bench.checkpoints else None
        """The files to resume from, or None for a new training.

        If the first of `stages` has a `first_step` above 0, these are the files that the trainer put into
        `saving_checkpoint`. Otherwise they are only the weights that the earlier stages ended with.
        """
        self._history = bench.checkpoints.history if bench.checkpoints else TrainingHistory()
        self._stage_index = 0
        self.seen: set[str] = set(self._history.trained_on)
        """The fingerprints of the items that were trained on."""
        self.tokens: int = sum(line["tokens"] for line in self._history.metrics)
        self.tool_errors: int = sum(line["tool_errors"] for line in self._history.metrics)
        self._context = bench
        self._plan = plan_of(recipe)
        self._demonstrations = Demonstrations(bench.environment, self._plan)
        self._journal = JsonLinesReader(self.scratch / JOURNAL)
        self._dropped_rollouts: list[str] = []

    def stages(self) -> list["Training"]:
        """Return a `Training` for each unfinished stage, with its own settings. Train them in order, on one adapter.

        Each stage counts its steps from 0. A trainer whose `max_stages` is 1 does not need this method.
        """
        if len(self.settings.stages) == 1:
            return [self]
        trainings, earlier_steps = [], 0
        for index, stage in enumerate(self.settings.stages):
            on_step = functools.partial(self._record_step_of_stage, index + 1, earlier_steps)
            training = Training(recipe_of_stage(self.recipe, index), replace(self._context, on_step=on_step))
            training.seen = self.seen
            training._stage_index = index
            trainings.append(training)
            earlier_steps += stage.steps
        return trainings[self._history.finished_stages :]

    @property
    def first_step(self) -> int:
        """The step at which this stage begins. It is 0 unless the stage resumes from a checkpoint."""
        return self._history.steps_of(self._stage_index)

    @property
    def earlier_seconds(self) -> float:
        """How long the steps of this stage before `first_step` took."""
        return self._history.seconds - self._history.seconds_before(self._stage_index) if self.first_step else 0.0

    @property
    def checkpoint_is_due(self) -> bool:
        """Whether the trainer should now call `saving_checkpoint`."""
        return self._context.checkpoints is not None and self._context.checkpoints.is_due

    def saving_checkpoint(self) -> AbstractContextManager[Path]:
        """Yield an empty folder for all that the trainer needs in order to continue after the last recorded step."""
        if self._context.checkpoints is None:
            raise TrainwrightError("this training keeps no checkpoints: check checkpoint_is_due first")
        return self._context.checkpoints.saving(self._stage_index, self.seen)

    @property
    def stage(self) -> Stage:
        """The keys of this stage, as an instance of the class that the trainer declares for its method."""
        stored = self.settings.stages[0]
        return self._context.methods[stored.method].model_validate(stored.model_dump())

    def loading(self) -> AbstractContextManager[None]:
        """Mark start-up work that `prepare` cannot do. No crash in it is the job's.

        Afterwards, the job's clock continues from the latest step that was recorded.
        """
        return self._context.off_the_clock()

    async def items(self, step: int) -> list[Item]:
        """Return one item for each group of a step. Steps count from 0."""
        first = step * self._plan.groups
        items = [await self._plan.item(self._context.environment, first + group) for group in range(self._plan.groups)]
        self.seen.update(map(fingerprint, items))
        return items

    async def demonstrations(self, step: int) -> list[Demonstration]:
        """Return the examples of a supervised step, which `Transcript.replay` tokenises. Ask in the order of steps."""
        demonstrations = await self._demonstrations.batch(step)
        self.seen.update(fingerprint(demonstration.item) for demonstration in demonstrations)
        return [translate_demonstration(each, self._context.call_format) for each in demonstrations]

    def tasks(self, step: int) -> list[Item]:
        """Return the same as `items`, for synchronous code."""
        return run_blocking(self.items(step))

    async def play(self, task: Item, policy: Policy) -> Scored:
        """Roll a policy out on an item, and score the rollout by the job's rubric."""
        return await self._plan.play(
            self._context.environment, task, with_call_format(policy, self._context.call_format)
        )

    def report(self, step: int, played: Sequence[Scored], tokens: int, **metrics: float) -> None:
        """Record a finished step from its rollouts. `tokens` counts all of their tokens, including the prompts."""
        reward = statistics.fmean(scored.reward for scored in played)
        rubric = {name: statistics.fmean(scored.scores[name] for scored in played) for name in played[0].scores}
        self.record(step, reward, rubric, tokens, sum(len(scored.raised) for scored in played), **metrics)

    def record(
        self, step: int, reward: float, rubric: Mapping[str, float], tokens: int, tool_errors: int, **metrics: float
    ) -> None:
        """Record a finished step from its mean reward, its mean rubric scores and its totals.

        A supervised step has no rubric. Its reward is the probability that the model gave to a token of the
        demonstrations' replies, as a geometric mean: `exp(-loss)`.
        """
        self.tokens += tokens
        self.tool_errors += tool_errors
        totals = {"tokens": tokens, "tool_errors": tool_errors}
        line = {"step": step + 1, "reward": reward, "rubric": dict(rubric), **totals, **metrics}
        method = self.settings.stages[0].method
        self._context.on_step(line if method == GRPO else {**line, "method": method})

    def carry(self, package: Path) -> None:
        """Copy the job into a Python package as `Recipe.carry` does, and have it write a journal for `read_journal`."""
        self.recipe.carry(package, scratch=self.scratch, unsafe_no_sandbox=self._context.unsafe_no_sandbox)
        (self.scratch / JOURNAL).touch()

    def read_journal(self) -> Sequence[str]:
        """Raise any fault of the carried job's environment, or return the errors since its last complete rollout."""
        for entry in self._journal.read_new():
            match entry:
                case {"task": item}:
                    self.seen.add(fingerprint(item))
                case {"fault": fault}:
                    raise as_fault(fault)
                case {"unconfined": message}:
                    raise SandboxUnavailable(message)
                case {"dropped": message}:
                    self._dropped_rollouts.append(message)
                case {"played": _}:
                    self._dropped_rollouts = []
        return self._dropped_rollouts

    def _record_step_of_stage(self, stage_number: int, earlier_steps: int, line: dict[str, Any]) -> None:
        self.tokens += line["tokens"]
        self.tool_errors += line["tool_errors"]
        self._context.on_step({**line, "step": earlier_steps + line["step"], "stage": stage_number})
