"""What an inner trainer implements, and what the runner hands it."""

import json
import statistics
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from trainwright.errors import TrainwrightError
from trainwright.jobs.recipe import Recipe, plan_of
from trainwright.plugin import Plugin
from trainwright.portable.carried import JOURNAL
from trainwright.portable.environment import Environment, Scored
from trainwright.portable.sandbox import SandboxUnavailable, as_fault
from trainwright.portable.turns import Policy
from trainwright.tasks.family import Item
from trainwright.tasks.splits import fingerprint
from trainwright.tasks.task import Limits, Model


@dataclass(frozen=True)
class Bench:
    """What the runner provides for one training."""

    environment: Environment
    scratch: Path
    logs: Path
    unsafe_no_sandbox: bool
    on_step: Callable[[dict[str, Any]], None]
    off_the_clock: Callable[[], AbstractContextManager[None]]


class Training:
    """One job being trained. It is the trainer's only way to the agent's code.

    A trainer in this process calls `tasks`, `play` and `report`. One that launches another program
    calls `carry`, and then `read_journal` and `record` as that program goes.
    """

    def __init__(self, recipe: Recipe, bench: Bench) -> None:
        self.recipe, self._plan, self._bench = recipe, plan_of(recipe), bench
        self.settings, self.model, self.limits, self.seed = recipe.settings, recipe.model, recipe.limits, recipe.seed
        self.scratch = bench.scratch
        """An empty folder, which is deleted afterwards."""
        self.logs = bench.logs
        """A folder that comes back with the result. It does not exist yet."""
        self.seen: set[str] = set()
        self.tokens = self.tool_errors = self._journal_read = 0
        self._dropped: list[str] = []

    def loading(self) -> AbstractContextManager[None]:
        """For a start-up that `prepare` cannot do. The job's clock starts afterwards, and no crash is the job's."""
        return self._bench.off_the_clock()

    def tasks(self, step: int) -> list[Item]:
        """One task for each group of a step. Steps count from 0."""
        plan = self._plan
        tasks = [plan.task(self._bench.environment, step * plan.groups + group) for group in range(plan.groups)]
        self.seen.update(map(fingerprint, tasks))
        return tasks

    async def play(self, task: Item, policy: Policy) -> Scored:
        return await self._plan.play(self._bench.environment, task, policy)

    def report(self, step: int, played: Sequence[Scored], tokens: int, **metrics: float) -> None:
        """Record a finished step. `tokens` counts every token of its rollouts, prompts included."""
        reward = statistics.fmean(scored.reward for scored in played)
        rubric = {name: statistics.fmean(scored.scores[name] for scored in played) for name in played[0].scores}
        self.record(step, reward, rubric, tokens, sum(len(scored.raised) for scored in played), **metrics)

    def record(
        self, step: int, reward: float, rubric: Mapping[str, float], tokens: int, tool_errors: int, **metrics: float
    ) -> None:
        """Like `report`, from a step's means and totals."""
        self.tokens += tokens
        self.tool_errors += tool_errors
        totals = {"tokens": tokens, "tool_errors": tool_errors}
        self._bench.on_step({"step": step + 1, "reward": reward, "rubric": dict(rubric), **totals, **metrics})

    def carry(self, package: Path) -> None:
        """As `Recipe.carry`, with a journal."""
        self.recipe.carry(package, scratch=self.scratch, unsafe_no_sandbox=self._bench.unsafe_no_sandbox)
        (self.scratch / JOURNAL).touch()

    def read_journal(self) -> Sequence[str]:
        """Raise what the carried job's environment raised, and give the errors since its last whole rollout."""
        with (self.scratch / JOURNAL).open("rb") as file:
            file.seek(self._journal_read)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._journal_read += len(line) + 1
            match json.loads(line):
                case {"task": task}:
                    self.seen.add(fingerprint(task))
                case {"fault": fault}:
                    raise as_fault(fault)
                case {"unconfined": message}:
                    raise SandboxUnavailable(message)
                case {"dropped": message}:
                    self._dropped.append(message)
                case {"played": _}:
                    self._dropped = []
        return self._dropped


class InnerTrainer(Plugin):
    """Trains the small model. It runs in the runner's process, so heavy imports belong in its methods."""

    honours: ClassVar[Mapping[str, Sequence[str] | None]] = {}
    """The `[prime_rl]` keys that it applies, each with the values that it knows, or None for all."""
    ceilings: ClassVar[Mapping[str, float]] = {}
    """Its own bounds on a task's limits, such as `max_temperature`. The probe applies the lower of the two."""
    gpus: ClassVar[int] = 1
    """How many a job takes, on a machine that has GPUs."""
    stays_warm: ClassVar[bool] = False
    """Whether its process may go on to other jobs. It must then leave nothing that could change their results."""

    def set_up(self) -> str:
        """Install what it needs on this machine, unless that is there, and check it. Returns a line about it."""
        return "needs no set-up"

    @abstractmethod
    def prepare(self, model: Model) -> None:
        """Download, import and check the machine. The job's clock has not started, and no failure is the job's."""

    @abstractmethod
    async def train(self, training: Training, adapter: Path) -> None:
        """Train, and save a PEFT adapter or a whole model in `adapter`. Raise JobFault for what the job caused."""

    def export(self, recipe: Recipe, folder: Path) -> None:
        """Fill an empty folder with the job in a form that runs without Trainwright."""
        raise TrainwrightError(f"the {self.name} trainer cannot export a job")


def limits_under(trainer: InnerTrainer, limits: Limits) -> Limits:
    return limits.model_copy(update={name: min(most, getattr(limits, name)) for name, most in trainer.ceilings.items()})
