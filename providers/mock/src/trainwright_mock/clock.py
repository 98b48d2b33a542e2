"""Simulated time."""

import asyncio
import heapq
import itertools
import sqlite3
import time

from trainwright import fleet

_LEAST_REAL_SLEEP = 0.002
_QUIET_REAL_SLEEP = 0.01


class SimulatedClock(fleet.Clock):
    """While anyone sleeps on it, it jumps from one waking to the next, no faster than `speed`.

    A busy machine therefore slows the simulation rather than making its pods look idle. While nobody sleeps on it,
    as after a crash, it runs on at `speed`.
    """

    def __init__(self, database: sqlite3.Connection, speed: float) -> None:
        self._db, self._speed, self._now = database, speed, 0.0
        self._sleepers: list[tuple[float, int, asyncio.Future[None]]] = []
        self.quiet = False
        """While there is no pod, racing ahead would only take the processor from the agents."""
        self._numbers = itertools.count()
        self._driver: asyncio.Task[None] | None = None
        database.execute("CREATE TABLE IF NOT EXISTS clock (id PRIMARY KEY, simulated, real)")
        database.execute("INSERT OR IGNORE INTO clock VALUES (0, 0.0, ?)", (time.time(),))

    def now(self) -> float:
        if self._driver and not self._driver.done():
            return self._now
        simulated, real = self._db.execute("SELECT simulated, real FROM clock").fetchone()
        return float(simulated + max(0, time.time() - real) * self._speed)

    async def sleep(self, seconds: float) -> None:
        waking: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._now = self.now()
        if not self._driver or self._driver.done() or self._driver.cancelling():
            self._sleepers, self._driver = [], asyncio.create_task(self._drive())
        heapq.heappush(self._sleepers, (self._now + seconds, next(self._numbers), waking))
        await waking

    async def rest(self) -> None:
        """If nobody sleeps on it, stop waiting for the last waking's time to pass."""
        if self._driver and all(waking.done() for *_, waking in self._sleepers) and self._driver.cancel():
            await asyncio.wait([self._driver])

    async def _drive(self) -> None:
        ahead, checked = 0.0, time.monotonic()
        while self._sleepers:
            when, _, waking = heapq.heappop(self._sleepers)
            if waking.done():
                continue
            ahead = max(0, ahead - (time.monotonic() - checked)) + max(0, when - self._now) / self._speed
            checked, self._now = time.monotonic(), max(self._now, when)
            self._db.execute("UPDATE clock SET simulated = ?, real = ?", (self._now, time.time()))
            waking.set_result(None)
            await asyncio.sleep(max(ahead if ahead > _LEAST_REAL_SLEEP else 0, _QUIET_REAL_SLEEP * self.quiet))
