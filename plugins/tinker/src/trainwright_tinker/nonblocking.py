"""Keeps the SDK's blocking calls off the event loop. Those calls retry for a long time if the server is down."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

import tinker

_T = TypeVar("_T")


async def run_in_daemon_thread(call: Callable[[], _T]) -> _T:
    """Run `call` like `asyncio.to_thread`, but in a daemon thread, so that Ctrl-C ends the process without waiting."""
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class NonBlockingTrainingClient:
    """Wraps a training client so that creating a sampling client returns at once.

    The cookbook's loop waits for each new sampling client on the event loop, which would pause every running episode.
    """

    def __init__(self, client: tinker.TrainingClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def create_sampling_client(self, path: str, **options: Any) -> "_LazySamplingClient":
        return _LazySamplingClient(lambda: self._client.create_sampling_client(path, **options))


class _LazySamplingClient:
    """Acts as both the SDK's future and that future's result. It creates the real client on the first `sample`."""

    def __init__(self, create: Callable[[], Awaitable[tinker.SamplingClient]]) -> None:
        self._create = create
        self._lock = asyncio.Lock()
        self._client: tinker.SamplingClient | None = None

    def result(self) -> Self:
        return self

    async def sample(self, **request: Any) -> Any:
        async with self._lock:
            if self._client is None:
                self._client = await self._create()
        return await self._client.sample(**request)
