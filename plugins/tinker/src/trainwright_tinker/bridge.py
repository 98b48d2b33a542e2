"""The cookbook calls an environment, and the engine calls a policy. This lets both be the caller.

The episode runs as a task of its own. Its policy puts each prompt in a queue, from which it becomes the cookbook's
observation, and the reply comes back through another.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import tinker
from tinker_cookbook.completers import StopCondition, TokenCompleter, TokensWithLogprobs
from tinker_cookbook.rl.rollout_runner import run_rollout
from tinker_cookbook.rl.types import Action, ActionExtra, Env, InitialObservationOverflow, StepResult

from trainwright import Episode
from trainwright_tinker.journal import Journal

Play = Callable[[TokenCompleter], Coroutine[Any, Any, Episode]]
"""Runs an episode, with a policy that samples from the given completer."""


@dataclass(frozen=True)
class _Request:
    prompt: tinker.ModelInput
    stop: StopCondition
    max_tokens: int | None


class _Queued(TokenCompleter):
    """The policy's side. None in `requests` says that the episode has ended."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[_Request | None] = asyncio.Queue()
        self.replies: asyncio.Queue[TokensWithLogprobs | Exception] = asyncio.Queue()

    async def __call__(
        self, model_input: tinker.ModelInput, stop: StopCondition, *, max_tokens: int | None = None
    ) -> TokensWithLogprobs:
        self.requests.put_nowait(_Request(model_input, stop, max_tokens))
        if isinstance(reply := await self.replies.get(), Exception):
            raise reply
        return reply


class Bridge(Env, TokenCompleter):
    """It is also the cookbook's completer, since `step` is told nothing of log-probabilities, caching or errors."""

    def __init__(self, play: Play, journal: Journal) -> None:
        self._play, self.journal, self._queued = play, journal, _Queued()
        self._task: asyncio.Task[Episode] | None = None

    @property
    def episode(self) -> Episode | None:
        """Its record, once it has ended by itself."""
        task = self._task
        return task.result() if task and task.done() and not task.cancelled() and not task.exception() else None

    async def run(self, completer: TokenCompleter) -> None:
        """Play the episode to its end. Cancelling this cancels the episode and its job."""
        self._completer = completer
        try:
            await run_rollout(self, self)
        finally:
            if self._task and self._task.cancel():
                await asyncio.wait([self._task])

    async def initial_observation(self) -> tuple[tinker.ModelInput, StopCondition] | InitialObservationOverflow:
        self._task = asyncio.create_task(self._play(self._queued))
        self._task.add_done_callback(lambda _: self._queued.requests.put_nowait(None))
        if not (request := await self._next()):
            return InitialObservationOverflow(reward=0.0)  # The cookbook's one way to end before the first turn.
        self.journal.begin()
        return request.prompt, request.stop

    async def __call__(
        self, model_input: tinker.ModelInput, stop: StopCondition, *, max_tokens: int | None = None
    ) -> TokensWithLogprobs:
        if recalled := self.journal.recall(model_input):
            self._queued.replies.put_nowait(recalled)
            return recalled
        try:
            reply = await self._completer(model_input, stop, max_tokens=self._max_tokens)
        except Exception as error:  # The policy decides what it means for the episode.
            self._queued.replies.put_nowait(error)
            return TokensWithLogprobs([], [])
        self.journal.add(model_input, reply)
        self._queued.replies.put_nowait(reply)
        return reply

    async def step(self, action: Action, *, extra: ActionExtra | None = None) -> StepResult:
        if request := await self._next():
            return StepResult(0.0, False, request.prompt, request.stop)
        return StepResult(0.0, True, tinker.ModelInput.empty(), [])

    async def _next(self) -> _Request | None:
        if request := await self._queued.requests.get():
            self._max_tokens = request.max_tokens
        elif self._task:
            self._task.result()  # What the engine raised ends the run.
        return request
