"""The pool's loop. One process of a home runs it at a time, and the next goes on from the records."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from trainwright.log import get_logger, redact
from trainwright_fleet.backend import Throttled
from trainwright_fleet.renting import Renter
from trainwright_fleet.roll_call import APPEARING_SECONDS, roll_call
from trainwright_fleet.site import Site
from trainwright_fleet.tending import Tender

_TICK_SECONDS = 5
_BACKOFF_SECONDS = 15
_LONGEST_WAIT = 300
_LISTING_SECONDS = {"changing": 10, "steady": 30, "empty": 300}

log = get_logger("fleet")


class Pool:
    def __init__(self, site: Site, renter: Renter) -> None:
        self._site, self._renter = site, renter

    async def run(self) -> None:
        """Until cancelled."""
        site = self._site
        tenders: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                async with self._calling():
                    await self._list_if_due()
                    await self._renter.grow()
                self._renter.end_vain_waits()
                for name in [name for name, task in tenders.items() if task.done()]:
                    tenders.pop(name).result()
                for rental in site.rentals.live():
                    if rental.usable and rental.name not in tenders:
                        tenders[rental.name] = asyncio.create_task(Tender(site, rental.name).run())
                await site.backend.clock.sleep(_TICK_SECONDS)
        finally:
            for task in tenders.values():
                task.cancel()
            await asyncio.gather(*tenders.values(), return_exceptions=True)

    async def wind_down(self, *, everything: bool, alone: bool) -> None:
        """Delete the pods that no job needs, or all, and wait until a listing confirms it.

        `alone` says that no other process runs the pool.
        """
        site = self._site
        if everything:
            async with self._calling():
                await roll_call(site)
        if everything and alone:
            await asyncio.gather(*(Tender(site, r.name).rescue() for r in site.rentals.live() if r.state == "job"))
        needed = bool(site.orders.waiting())
        for rental in site.rentals.live():
            if everything or not (site.orders.get(rental.job) or needed):
                site.rentals.retire(rental.name, "it was shut down", site.now())
        deadline = site.now() + APPEARING_SECONDS + _LONGEST_WAIT
        while site.now() < deadline and any(rental.state == "ending" for rental in site.rentals.live()):
            async with self._calling():
                await roll_call(site)
            if any(rental.state == "ending" for rental in site.rentals.live()):
                await site.backend.clock.sleep(2)

    async def _list_if_due(self) -> None:
        live = self._site.rentals.live()
        changing = any(rental.state in ("boot", "ending") or rental.ends for rental in live)
        seconds = _LISTING_SECONDS["changing" if changing else "steady" if live else "empty"]
        if self._site.now() - self._site.listed_at >= seconds:
            await roll_call(self._site)

    @contextlib.asynccontextmanager
    async def _calling(self) -> AsyncIterator[None]:
        """The pool outlives any trouble with the cloud, since nothing else would delete the pods."""
        try:
            yield
        except Throttled as error:
            await self._site.backend.clock.sleep(min(max(error.seconds, 1), _LONGEST_WAIT))
        except Exception as error:
            self._renter.note(error)
            log.warning("the cloud failed", cause=redact(str(error) or repr(error)))
            await self._site.backend.clock.sleep(_BACKOFF_SECONDS)
