"""Simulated time, which is stored in the mock cloud's database so that all processes share it."""

import asyncio
import heapq
import itertools
import sqlite3
import time

from trainwright_fleet import Clock

_MIN_REAL_SLEEP = 0.002
"""The clock pauses only once it is this many real seconds ahead of its speed, because short sleeps are imprecise."""
_IDLE_REAL_SLEEP = 0.01


class SimulatedClock(Clock):
    """A clock that runs at up to `speed` times real time.

    While any task is sleeping, the clock jumps from one wake-up to the next. A busy computer therefore slows the
    simulation down, and does not make the pods look idle. While no task is sleeping, as after a crash, the clock runs
    freely at `speed`.
    """

    def __init__(self, database: sqlite3.Connection, speed: float) -> None:
        self.idle = False
        """Set while the cloud has no pods. The clock then slows down, to leave the processor to the agents."""
        self._db = database
        self._speed = speed
        self._now = 0.0
        self._sleepers: list[tuple[float, int, asyncio.Future[None]]] = []
        """A heap of each sleeper's wake-up time, a number that breaks ties, and the future that wakes it."""
        self._tie_breakers = itertools.count()
        self._driver: asyncio.Task[None] | None = None
        database.execute("CREATE TABLE IF NOT EXISTS clock (id PRIMARY KEY, simulated, real)")
        database.execute("INSERT OR IGNORE INTO clock VALUES (0, 0.0, ?)", (time.time(),))

    def now(self) -> float:
        if self._driver and not self._driver.done():
            return self._now
        simulated, real = self._db.execute("SELECT simulated, real FROM clock").fetchone()
        return float(simulated + max(0, time.time() - real) * self._speed)

    async def sleep(self, seconds: float) -> None:
        wake_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._now = self.now()
        if not self._driver or self._driver.done() or self._driver.cancelling():
            self._sleepers = []
            self._driver = asyncio.create_task(self._wake_sleepers())
        heapq.heappush(self._sleepers, (self._now + seconds, next(self._tie_breakers), wake_up))
        await wake_up

    async def stop_if_unused(self) -> None:
        """End the clock's background task if no task is sleeping. It may still be pausing after the last wake-up."""
        has_sleepers = any(not wake_up.done() for _, _, wake_up in self._sleepers)
        if self._driver and not has_sleepers and self._driver.cancel():
            await asyncio.wait([self._driver])

    async def _wake_sleepers(self) -> None:
        real_seconds_ahead = 0.0
        checked_at = time.monotonic()
        while self._sleepers:
            when, _, wake_up = heapq.heappop(self._sleepers)
            if wake_up.done():  # The sleeper was cancelled.
                continue
            real_seconds_ahead = max(0, real_seconds_ahead - (time.monotonic() - checked_at))
            real_seconds_ahead += max(0, when - self._now) / self._speed
            checked_at = time.monotonic()
            self._now = max(self._now, when)
            self._db.execute("UPDATE clock SET simulated = ?, real = ?", (self._now, time.time()))
            wake_up.set_result(None)
            pause = real_seconds_ahead if real_seconds_ahead > _MIN_REAL_SLEEP else 0
            if self.idle:
                pause = max(pause, _IDLE_REAL_SLEEP)
            await asyncio.sleep(pause)
