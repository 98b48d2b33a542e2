"""For calls into the SDK that block, and that retry for a long time where the server does not answer."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import tinker

_T = TypeVar("_T")


async def in_background(call: Callable[[], _T]) -> _T:
    """Like `asyncio.to_thread`, but the process does not wait for the thread, so Ctrl-C still ends it."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Unblocking:
    """A training client for the cookbook's loop, which would otherwise hold up every episode for each new sampler."""

    def __init__(self, learner: tinker.TrainingClient) -> None:
        self._learner = learner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def create_sampling_client(self, path: str, **options: Any) -> "_Sampler":
        return _Sampler(lambda: self._learner.create_sampling_client(path, **options))


class _Sampler:
    """Both the future and its result. The real client is made when it is first asked to sample."""

    def __init__(self, create: Callable[[], Awaitable[tinker.SamplingClient]]) -> None:
        self._create, self._lock = create, asyncio.Lock()
        self._client: tinker.SamplingClient | None = None

    def result(self) -> "_Sampler":
        return self

    async def sample(self, **request: Any) -> Any:
        async with self._lock:
            self._client = self._client or await self._create()
        return await self._client.sample(**request)
