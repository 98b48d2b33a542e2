"""The interface of a training environment: it makes items, runs tools and scores rollouts."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .loop import EARLIER_MESSAGES, Rollout, Rules, Solution, roll_out
from .messages import Policy
from .tools import Tool

MAX_REWARD = 1e6


class EnvironmentFault(Exception):
    """The agent's environment raised an exception, broke its contract or passed a limit.

    `code` becomes the code of a validation problem, and `line` is a line of the environment's code file. After a
    `fatal` fault, the environment cannot be used any more.
    """

    def __init__(self, code: str, message: str, line: int | None = None, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.line = line
        self.fatal = fatal


@dataclass(frozen=True)
class Scored:
    """A rollout with each rubric function's score, their weighted sum, and the exceptions that its tools raised."""

    rollout: Rollout
    scores: Mapping[str, float]
    reward: float
    raised: tuple[EnvironmentFault, ...] = ()


class RolloutState(ABC):
    """One rollout's own state in an environment. It ends with either `score` or `discard`."""

    raised: Sequence[EnvironmentFault] = ()
    """The exceptions that the tools have raised so far."""

    @abstractmethod
    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Run a tool and return its reply. Raise ToolError for a failure that the model should be told about."""

    @abstractmethod
    async def score(self, rollout: Rollout) -> Mapping[str, float]:
        """Return the score of each function in the environment's rubric, and free the state."""

    async def discard(self) -> None:  # noqa: B027 - A state that holds nothing need not implement this.
        """Free the state of a rollout that will not be scored."""


class Environment(ABC):
    """The training environment that an agent wrote, ready to use. Every method may raise EnvironmentFault."""

    tools: Sequence[Tool] | None = ()
    """The tools that the environment defines, or None if `problems` kept them from being read."""
    rubric: Sequence[str] | None = ()
    """The names of the rubric's functions, or None if `problems` kept them from being read."""
    has_solve: bool = False
    """Whether `solve` works. Otherwise, an item has an "answer" if its right answer is known."""
    has_demonstrations: bool = False
    """Whether `demonstrations` works. Otherwise, supervised training uses the items of `make_task`."""
    problems: Sequence[EnvironmentFault] = ()
    """The breaches of the contract that were found while loading. Validation reports them."""
    lines: Mapping[str, int] = {}
    """The line on which each function starts, by name, for the messages of validation."""
    sandbox_layers: tuple[str, ...] = ()
    """The layers of confinement under which the agent's code runs."""

    @abstractmethod
    async def make_task(self, seed: int, progress: float) -> dict[str, Any]:
        """Return an item with a "prompt". It must depend only on the seed and on `progress`, which goes from 0 to 1."""

    @abstractmethod
    async def start_rollout(self, item: Mapping[str, Any]) -> RolloutState:
        """Start a rollout on its own copy of an item. Many rollouts may be open at once."""

    async def solve(self, item: Mapping[str, Any]) -> Solution:
        """Return the calls and the answer that solve an item."""
        raise EnvironmentFault("solve", "this environment cannot solve its own items")

    def demonstrations(self, seed: int) -> AsyncIterator[dict[str, Any]]:
        """Yield one pass of items, or of conversations under "messages", in an order that depends only on the seed."""
        raise EnvironmentFault("demonstrations", "this environment has no demonstrations")

    def close(self) -> None:  # noqa: B027 - An environment that holds nothing need not implement this.
        """Free the environment's processes and files."""


async def play(
    environment: Environment, item: Mapping[str, Any], policy: Policy, rules: Rules, weights: Mapping[str, float]
) -> Scored:
    """Roll a policy out on an item, and score the rollout. A rubric function without a weight has a weight of 1."""
    state = await environment.start_rollout(item)
    try:
        rollout = await roll_out(policy, item["prompt"], state.call_tool, rules, item.get(EARLIER_MESSAGES, ()))
    except EnvironmentFault:
        raise
    except BaseException:  # A rollout that is cancelled must not go on using the job's memory.
        with contextlib.suppress(EnvironmentFault):
            await state.discard()
        raise
    scores = await state.score(rollout)
    reward = sum(weights.get(name, 1.0) * score for name, score in scores.items())
    if not math.isfinite(reward) or abs(reward) > MAX_REWARD:
        message = f"the rubric's weighted sum is {reward:g}, and must stay within ±{MAX_REWARD:g}"
        raise EnvironmentFault("rubric_not_finite", message)
    return Scored(rollout, scores, reward, tuple(state.raised))
