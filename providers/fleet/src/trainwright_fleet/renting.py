"""Rents a pod for each waiting job that no free pod will take, by walking the ladder."""

import math
from collections.abc import Sequence

from trainwright.errors import InfrastructureFault
from trainwright.log import get_logger, redact
from trainwright.scheduler.provider import Ladder
from trainwright.store.ledger import Payer
from trainwright_fleet.backend import NoStock, Offer, Refused, Throttled
from trainwright_fleet.config import Rung
from trainwright_fleet.orders import Order
from trainwright_fleet.rentals import Rental
from trainwright_fleet.site import Site

MOST_FAILED_BOOTS = 6
_PRICE_SECONDS = 600
_RESTOCK_SECONDS = 60
_REFUSAL_SECONDS = 300
_BREAK_SECONDS = 3600

log = get_logger("fleet")


class Renter:
    def __init__(self, site: Site, ladder: Ladder) -> None:
        self._site, self._ladder = site, ladder
        self._offers: Sequence[Offer] = ()
        self._priced, self._last_work = -math.inf, site.now()
        self._sold_out: dict[Rung, float] = {}
        self._capped: dict[Payer, float] = {}
        self._refusal = (-math.inf, "")
        self._trouble = "no pod was free"

    def note(self, error: Exception) -> None:
        """Learn from a failed call to the cloud."""
        self._trouble = redact(str(error) or repr(error))
        if isinstance(error, Refused):
            self._refusal = (self._site.now(), self._trouble)

    async def grow(self) -> None:
        site = self._site
        if site.now() - self._refusal[0] < _REFUSAL_SECONDS or not (waiting := site.orders.waiting()):
            return
        live = site.rentals.live()
        free, room = [rental for rental in live if rental.state in ("boot", "idle")], site.config.max_pods - len(live)
        self._capped = {payer: until for payer, until in self._capped.items() if live and until > site.now()}
        for order in waiting:
            if taker := next((rental for rental in free if _fits(order, rental)), None):
                free.remove(taker)
            elif room > 0 and site.orders.payer(order.key).shared() not in self._capped:
                room -= await self._rent_for(order)

    def end_vain_waits(self) -> None:
        site, minutes = self._site, self._site.config.wait_minutes
        if any(rental.state == "job" for rental in site.rentals.live()):
            self._last_work = site.now()
        refused = site.now() - self._refusal[0] < _REFUSAL_SECONDS
        if refused or site.now() - self._last_work > 60 * minutes:
            for order in site.orders.waiting():
                if refused:
                    self._fail(order, self._refusal[1])
                elif site.now() - order.since > 60 * minutes:
                    self._fail(order, f"no pod within {minutes:g} minutes: {self._trouble}")

    async def choices(self, order: Order) -> list[tuple[Rung, Offer]]:
        """The rungs that suit the job at today's prices, best first. Raises NoStock if there is none."""
        site = self._site
        if site.now() - self._priced > _PRICE_SECONDS:
            self._offers, self._priced = await site.backend.offers(site.config.ladder), site.now()
        offers = {(offer.gpu, offer.cloud): offer for offer in self._offers}
        seconds, rungs, unfit = site.home.timings.mean_seconds(site.provider, order.task), [], []
        for rung in site.config.ladder:
            if not (offer := offers.get((rung.gpu, rung.cloud))):
                unfit.append(f"{rung.gpu} is not offered in the {rung.cloud} cloud")
            elif not order.fits(rung.count, offer.memory_gb):
                unfit.append(f"{rung.label} has {offer.memory_gb:g} GB each")
            elif not rung.allows(price := rung.count * offer.usd_per_gpu_hour):
                unfit.append(f"{rung.label} costs ${price:g} an hour")
            else:
                rungs.append({**rung.model_dump(), "usd_per_hour": price, "seconds_per_job": seconds.get(rung.label)})
        if not rungs:
            needs = f"{order.gpus} GPUs" + f" of {order.memory_gb:g} GB" * bool(order.memory_gb)
            raise NoStock(f"no rung of provider.ladder suits {order.task}, which needs {needs}: {'; '.join(unfit)}")
        ordered = [Rung(**{key: rung[key] for key in Rung.model_fields}) for rung in self._ladder.order(rungs)]
        return [(rung, offers[rung.gpu, rung.cloud]) for rung in ordered]

    async def _rent_for(self, order: Order) -> bool:
        site = self._site
        if len(failed := site.failed_boots) >= MOST_FAILED_BOOTS and site.now() - failed[-1][0] < _BREAK_SECONDS:
            self._fail(order, f"{len(failed)} pods in a row failed to start, the last as {failed[-1][1]}")
            return False
        try:
            return await self._walk(order, await self.choices(order))
        except NoStock as lack:
            self._fail(order, str(lack))
            return False

    async def _walk(self, order: Order, choices: Sequence[tuple[Rung, Offer]]) -> bool:
        site, payer, caps = self._site, self._site.orders.payer(order.key), []
        seconds = order.seconds_with_a_boot(site.config)
        for rung, offer in choices:
            if site.now() - self._sold_out.get(rung, -math.inf) < _RESTOCK_SECONDS:
                continue
            rental = site.rentals.draft(rung, offer.memory_gb, rung.count * offer.usd_per_gpu_hour, payer, site.now())
            if cap := site.rentals.intend(rental, seconds):
                caps.append(cap)
            elif await self._create(rental):
                return True
        if caps and site.rentals.live():  # What is held for the other pods may yet come free.
            self._capped[payer.shared()] = site.now() + _RESTOCK_SECONDS
        elif len(caps) == len(choices) > 0:
            site.orders.fail(order.key, f"{caps[0]} does not cover another pod", "over_budget")
        return False

    async def _create(self, rental: Rental) -> bool:
        site = self._site
        try:
            pod = await site.backend.create(rental.name, rental.rung)
        except (NoStock, Refused, Throttled) as error:
            site.rentals.forget(rental.name)
            if not isinstance(error, NoStock):
                raise
            self._sold_out[rental.rung], self._trouble = site.now(), f"{rental.rung.label}: {error}"
            return False
        except Exception as error:  # The record stays, so the roll call finds the pod if it was made.
            raise InfrastructureFault(f"asking for a pod had no clear answer: {error}") from error
        site.rentals.update(rental.name, id=pod.id)
        log.info("pod_created", pod=rental.name, gpu=rental.rung.label, usd_per_hour=rental.usd_per_hour)
        return True

    def _fail(self, order: Order, message: str) -> None:
        """Unless a pod that we have can take the job in time."""
        if not any(rental.usable and _fits(order, rental) for rental in self._site.rentals.live()):
            self._site.orders.fail(order.key, message)


def _fits(order: Order, rental: Rental) -> bool:
    return order.fits(rental.rung.count, rental.memory_gb)
