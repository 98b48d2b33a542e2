"""Connects the cookbook's rollout loop to the engine's episode loop.

Both loops expect to be the caller: the cookbook calls an environment, and the engine calls a policy. The episode
therefore runs as a separate asyncio task. Its policy puts each prompt in a queue, and the cookbook receives that prompt
as an observation. The sampled reply returns to the policy through a second queue.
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

RunEpisode = Callable[[TokenCompleter], Coroutine[Any, Any, Episode]]
"""A function that runs an episode with a policy that samples from the given completer."""


@dataclass(frozen=True)
class _SampleRequest:
    prompt: tinker.ModelInput
    stop: StopCondition
    max_tokens: int | None


class _QueueCompleter(TokenCompleter):
    """The completer that the episode's policy calls. None in `requests` means that the episode has ended."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[_SampleRequest | None] = asyncio.Queue()
        self.replies: asyncio.Queue[TokensWithLogprobs | Exception] = asyncio.Queue()

    async def __call__(
        self, model_input: tinker.ModelInput, stop: StopCondition, *, max_tokens: int | None = None
    ) -> TokensWithLogprobs:
        self.requests.put_nowait(_SampleRequest(model_input, stop, max_tokens))
        reply = await self.replies.get()
        if isinstance(reply, Exception):
            raise reply
        return reply


class EpisodeBridge(Env, TokenCompleter):
    """Presents one episode to the cookbook as an environment.

    The bridge is also the cookbook's completer. The policy needs each reply's log-probabilities, cache hits and errors,
    and the cookbook passes none of these to `step`.
    """

    def __init__(self, run_episode: RunEpisode, journal: Journal) -> None:
        self.journal = journal
        self._run_episode = run_episode
        self._queues = _QueueCompleter()
        self._episode_task: asyncio.Task[Episode] | None = None
        self._max_tokens: int | None = None

    @property
    def episode(self) -> Episode | None:
        """The episode's record, or None if the episode is unfinished, was cancelled or raised an exception."""
        task = self._episode_task
        if task is None or not task.done() or task.cancelled() or task.exception():
            return None
        return task.result()

    async def run(self, completer: TokenCompleter) -> None:
        """Run the episode to its end, sampling from `completer`. Cancelling this cancels the episode and its job."""
        self._completer = completer
        try:
            await run_rollout(self, self)
        finally:
            if self._episode_task and self._episode_task.cancel():
                await asyncio.wait([self._episode_task])

    async def initial_observation(self) -> tuple[tinker.ModelInput, StopCondition] | InitialObservationOverflow:
        """Start the episode, and return its first prompt."""
        self._episode_task = asyncio.create_task(self._run_episode(self._queues))
        self._episode_task.add_done_callback(lambda _: self._queues.requests.put_nowait(None))
        request = await self._next_request()
        if request is None:
            # The cookbook has no other way to end a rollout before its first turn.
            return InitialObservationOverflow(reward=0.0)
        self.journal.start_replay()
        return request.prompt, request.stop

    async def __call__(
        self, model_input: tinker.ModelInput, stop: StopCondition, *, max_tokens: int | None = None
    ) -> TokensWithLogprobs:
        """Replay a reply from the journal or sample a new one, and give it to both the policy and the cookbook."""
        if replayed := self.journal.replay(model_input):
            self._queues.replies.put_nowait(replayed)
            return replayed
        try:
            reply = await self._completer(model_input, stop, max_tokens=self._max_tokens)
        except Exception as error:  # The policy decides what the error means for the episode.
            self._queues.replies.put_nowait(error)
            return TokensWithLogprobs([], [])
        self.journal.append(model_input, reply)
        self._queues.replies.put_nowait(reply)
        return reply

    async def step(self, action: Action, *, extra: ActionExtra | None = None) -> StepResult:
        """Wait for the episode's next prompt or its end. Rewards are assigned later, to the whole group."""
        request = await self._next_request()
        if request is None:
            return StepResult(0.0, True, tinker.ModelInput.empty(), [])
        return StepResult(0.0, False, request.prompt, request.stop)

    async def _next_request(self) -> _SampleRequest | None:
        request = await self._queues.requests.get()
        if request is not None:
            self._max_tokens = request.max_tokens
        elif self._episode_task:
            self._episode_task.result()  # If the engine raised an exception, this raises it again and ends the run.
        return request
