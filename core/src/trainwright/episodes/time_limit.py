"""The agent's time limit, which does not count the time in which this process was suspended."""

import asyncio
import contextlib
from collections.abc import Iterator

_TICK_SECONDS = 0.5


@contextlib.contextmanager
def expiring_after(timeout: asyncio.Timeout, seconds: float | None) -> Iterator[None]:
    """Make a timeout expire once the event loop has run for this long. The block must enter the timeout at once."""
    loop = asyncio.get_running_loop()
    next_tick: asyncio.Handle | None = None

    def tick(seconds_left: float) -> None:
        nonlocal next_tick
        if seconds_left <= 0:
            timeout.reschedule(loop.time())
        else:  # However late the next tick comes, it counts only the time that it was meant to wait.
            next_tick = loop.call_later(min(seconds_left, _TICK_SECONDS), tick, seconds_left - _TICK_SECONDS)

    if seconds:
        next_tick = loop.call_soon(tick, seconds)
    try:
        yield
    finally:
        if next_tick:
            next_tick.cancel()
