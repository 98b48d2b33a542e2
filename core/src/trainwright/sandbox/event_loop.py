"""An asyncio event loop that works inside the sandbox, for agent code with `async def` functions."""

from __future__ import annotations

import asyncio
import selectors
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_IDLE_SECONDS = 1.0


class _SleepingSelector(selectors.SelectSelector):
    """Waits only for timers. Confined code has no sockets to wait for, and may not call `select` or `poll`."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        time.sleep(_IDLE_SECONDS if timeout is None else timeout)
        return []


class _InlineExecutor(ThreadPoolExecutor):
    """Runs the work of `asyncio.to_thread` at once, because confined code cannot start a thread."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


def sandbox_event_loop() -> asyncio.AbstractEventLoop:
    """Create the loop. Call this before confinement, because asyncio opens a socket pair that leads to itself."""
    loop = asyncio.SelectorEventLoop(_SleepingSelector())
    loop.set_default_executor(_InlineExecutor())
    return loop
