"""Scores a model with the family's own tools, prompt and grader."""

import asyncio
import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from trainwright.errors import InfrastructureFault, TrainwrightError
from trainwright.plugin import Plugin
from trainwright.portable.rollout import Rollout, Rules, roll_out
from trainwright.portable.turns import Policy
from trainwright.tasks.family import Family, Item, invoker
from trainwright.tasks.task import Limits, Model


@dataclass(frozen=True)
class Serving:
    """A model that is ready to answer."""

    policy: Callable[[], Policy]
    """Makes a greedy policy for one rollout."""
    concurrency: int
    hardware: str


class Evaluator(Plugin):
    """Serves a model for evaluation. Heavy imports belong in `serve`."""

    stays_warm: ClassVar[bool] = False
    """As for an inner trainer."""

    def set_up(self) -> str:
        """Install what it needs on this machine, unless that is there, and check it. Returns a line about it."""
        return "needs no set-up"

    @abstractmethod
    def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AbstractAsyncContextManager[Serving]:
        """Load the base model, with the saved adapter if there is one. A config.json there marks a whole model."""

    def merge(self, model: Model, adapter: Path, folder: Path) -> None:
        """Write the base model with the adapter folded into its weights, and its tokenizer."""
        raise TrainwrightError(f"the evaluator {self.name} cannot merge an adapter")


async def evaluate(
    family: Family, items: Sequence[Item], rules: Rules, serving: Serving, on_progress: Callable[[int], None]
) -> list[tuple[float, Rollout]]:
    """Each item's score and rollout, in order."""
    attempts = await attempt_all(family, items, rules, serving, on_progress)
    return [(graded(family, item, rollout), rollout) for item, rollout in attempts]


async def attempt_all(
    family: Family, items: Sequence[Item], rules: Rules, serving: Serving, on_progress: Callable[[int], None]
) -> list[tuple[Item, Rollout]]:
    """Each item as the tools left it, and its rollout."""

    async def attempt(original: Item) -> tuple[Item, Rollout]:
        item = copy.deepcopy(original)
        return item, await roll_out(serving.policy(), item["prompt"], invoker(family, item), rules)

    # Fixed waves give every item the same batch on every run, and so the same rounding.
    attempts: list[tuple[Item, Rollout]] = []
    for start in range(0, len(items), serving.concurrency):
        attempts += await asyncio.gather(*map(attempt, items[start : start + serving.concurrency]))
        on_progress(len(attempts))
    return attempts


def graded(family: Family, item: Item, rollout: Rollout) -> float:
    if not 0 <= (score := float(family.grade(item, rollout))) <= 1:
        raise InfrastructureFault(f"the grader of {family.name} gave {score}, which is not from 0 to 1")
    return score
