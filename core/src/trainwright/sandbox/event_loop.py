"""An asyncio event loop that works inside the sandbox, for agent code with `async def` functions."""

from __future__ import annotations

import asyncio
import selectors
import time

_IDLE_SECONDS = 1.0


class _SleepingSelector(selectors.SelectSelector):
    """Waits only for timers. Confined code has no sockets to wait for, and may not call `select` or `poll`."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        time.sleep(_IDLE_SECONDS if timeout is None else timeout)
        return []


def sandbox_event_loop() -> asyncio.AbstractEventLoop:
    """Create the loop. Call this before confinement, because asyncio opens a socket pair that leads to itself."""
    return asyncio.SelectorEventLoop(_SleepingSelector())
