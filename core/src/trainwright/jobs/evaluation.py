"""Scores a model with the family's own tools, prompt and grader. None of the agent's code takes part."""

import asyncio
import copy
import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from trainwright.errors import InfrastructureFault, TrainwrightError
from trainwright.jobs.call_formats import call_format_of, with_call_format
from trainwright.plugin import Plugin
from trainwright.registry import Registry
from trainwright.rollout.call_formats import CallFormat
from trainwright.rollout.concurrency import wait_for
from trainwright.rollout.loop import EARLIER_MESSAGES, Rollout, Rules, roll_out
from trainwright.rollout.messages import Policy
from trainwright.tasks.family import Family, Item, tool_caller
from trainwright.tasks.task import Limits, Model

_ITEMS_A_REPORT = 32


@dataclass(frozen=True)
class Serving:
    """A model that is loaded and ready to answer."""

    policy: Callable[[], Policy]
    """Makes a greedy policy for one rollout."""
    concurrency: int
    """How many rollouts are run at once."""
    hardware: str
    """The device's name. It is stored with the scores, because other hardware can round differently."""

    def for_model(self, model: Model, registry: Registry) -> "Serving":
        """Return a copy whose policies make the calls that are written in the model's own call format."""
        call_format = call_format_of(model, registry)
        return replace(self, policy=lambda: with_call_format(self.policy(), call_format))


class Evaluator(Plugin):
    """Serves a model for evaluation. Every command loads every plugin, so import heavy libraries inside `serve`."""

    plugin_kind = "evaluator"
    stays_warm: ClassVar[bool] = False
    """Whether the process may be reused for other requests. The evaluator must then leave nothing that affects them."""

    def set_up(self) -> str:
        """Install and check whatever the evaluator needs on this machine, and return a one-line summary."""
        return "needs no set-up"

    @abstractmethod
    def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AbstractAsyncContextManager[Serving]:
        """Load the base model, with the trained weights in `adapter` if it is given.

        If that folder has a config.json, it holds a whole model. Raise an error if the weights cannot be loaded.
        """

    def check_model(self, model: Model, call_formats: Sequence[CallFormat]) -> Model:
        """Return a base model with its `call_format` and `fixes`, or raise ConfigError if it cannot be used.

        This runs on the user's own machine, once for each revision in a home, before any request uses the model.
        """
        return model

    def merge(self, model: Model, adapter: Path, folder: Path) -> None:
        """Write the base model, with the adapter merged into its weights, and its tokenizer into `folder`."""
        raise TrainwrightError(f"the evaluator {self.name} cannot merge an adapter")


@dataclass(frozen=True)
class Attempt:
    """A model's rollout on an item. `item` includes any changes that the tools made to it."""

    item: Item
    rollout: Rollout

    def score(self, family: Family) -> float:
        """Grade the rollout. Raises InfrastructureFault if the family's grader gives a score outside 0 to 1."""
        score = float(wait_for(family.grade(self.item, self.rollout)))
        if not 0 <= score <= 1:
            raise InfrastructureFault(f"the grader of {family.name} gave {score}, which is not from 0 to 1")
        return score


async def attempt_items(
    family: Family, items: Sequence[Item], rules: Rules, serving: Serving, on_progress: Callable[[int], None]
) -> list[Attempt]:
    """Let a model attempt every item, and return the attempts in order. `on_progress` is given the number done."""
    counter = itertools.count(1)

    async def attempt(original: Item) -> Attempt:
        item = copy.deepcopy(original)
        call_tool, earlier = tool_caller(family, item), item.get(EARLIER_MESSAGES, ())
        rollout = await roll_out(serving.policy(), item["prompt"], call_tool, rules, earlier)
        done = next(counter)
        if done % _ITEMS_A_REPORT == 0 or done == len(items):
            on_progress(done)
        return Attempt(item, rollout)

    # Fixed batches give every item the same neighbours on every run, and therefore the same rounding.
    attempts: list[Attempt] = []
    for start in range(0, len(items), serving.concurrency):
        attempts += await asyncio.gather(*map(attempt, items[start : start + serving.concurrency]))
    return attempts
