"""For calls into the SDK that block, and that retry for a long time where the server does not answer."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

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
