"""Rents a pod for each waiting job that no free pod will take."""

import math
from collections.abc import Sequence

from trainwright import InfrastructureFault, Ladder, Payer, get_logger
from trainwright_fleet.backend import NoStock, Offer, Refused, Throttled
from trainwright_fleet.config import Rung
from trainwright_fleet.orders import Order
from trainwright_fleet.rentals import Rental, new_rental
from trainwright_fleet.state import Failure, PoolState, describe_error

MAX_FAILED_BOOTS = 6
_FAILED_BOOTS_PAUSE_SECONDS = 3600
"""How long nothing is rented after too many pods in a row have failed to boot."""
_REFUSAL_PAUSE_SECONDS = 300
"""How long nothing is rented after the cloud has refused a request."""
_RETRY_SECONDS = 60
"""The time after which a rung without stock, or a payer at its cap, is tried again."""
_PRICE_CACHE_SECONDS = 600

log = get_logger("fleet")


class Autoscaler:
    """Decides when to rent a pod and from which rung, and fails the jobs for which no pod can be rented."""

    def __init__(self, state: PoolState, ladder: Ladder) -> None:
        self._state = state
        self._ladder = ladder
        self._offers: Sequence[Offer] = ()
        self._offers_fetched_at = -math.inf
        self._last_busy_at = state.now()
        self._sold_out_at: dict[Rung, float] = {}
        self._capped_until: dict[Payer, float] = {}
        self._last_refusal = Failure(-math.inf, "")
        self._last_problem = "no pod was free"

    def record_error(self, error: Exception) -> None:
        """Remember a failed call to the cloud, in order to explain a long wait and to pause after a refusal."""
        self._last_problem = describe_error(error)
        if isinstance(error, Refused):
            self._last_refusal = Failure(self._state.now(), self._last_problem)

    async def scale_up(self) -> None:
        """Rent pods for the waiting jobs, as far as `max_pods` and the budgets allow."""
        state = self._state
        if self._was_recently_refused():
            return
        waiting = state.orders.waiting()
        if not waiting:
            return
        live = state.rentals.live()
        free = [rental for rental in live if rental.state in ("boot", "idle")]
        room = state.config.max_pods - len(live)
        # Without any pod, no held money can come free, so there is nothing for a capped payer to wait for.
        self._capped_until = {
            payer: until for payer, until in self._capped_until.items() if live and until > state.now()
        }
        for order in waiting:
            free_pod = next((rental for rental in free if _fits(order, rental)), None)
            if free_pod:
                free.remove(free_pod)
            elif room > 0 and not self._is_capped(order) and await self._rent_for(order):
                room -= 1

    def fail_unservable_orders(self) -> None:
        """Fail the waiting jobs if the cloud refuses us, or if no pod has worked for `wait_minutes`."""
        state, minutes = self._state, self._state.config.wait_minutes
        if any(rental.state == "job" for rental in state.rentals.live()):
            self._last_busy_at = state.now()
        if self._was_recently_refused():
            for order in state.orders.waiting():
                self._fail_unless_a_pod_fits(order, self._last_refusal.reason)
        elif state.now() - self._last_busy_at > 60 * minutes:
            for order in state.orders.waiting():
                if state.now() - order.since > 60 * minutes:
                    self._fail_unless_a_pod_fits(order, f"no pod within {minutes:g} minutes: {self._last_problem}")

    async def suitable_rungs(self, order: Order) -> list[tuple[Rung, Offer]]:
        """Return the rungs that suit a job at current prices, best first. Raises NoStock if there are none."""
        state = self._state
        offers = await self._current_offers()
        seconds_per_job = state.home.timings.mean_seconds(state.provider, order.task)
        candidates = []
        rejections = []
        for rung in state.config.ladder_for(order.gpus):
            offer = offers.get((rung.gpu, rung.cloud))
            if offer is None:
                rejections.append(f"{rung.gpu} is not offered in the {rung.cloud} cloud")
                continue
            price = rung.count * offer.usd_per_gpu_hour
            if not order.fits(rung.count, offer.memory_gb):
                rejections.append(f"{rung.label} has {offer.memory_gb:g} GB each")
            elif not rung.allows(price):
                rejections.append(f"{rung.label} costs ${price:g} an hour")
            else:
                seconds = seconds_per_job.get(rung.label)
                candidates.append({**rung.model_dump(), "usd_per_hour": price, "seconds_per_job": seconds})
        if not candidates:
            needs = f"{order.gpus} GPUs"
            if order.memory_gb:
                needs += f" of {order.memory_gb:g} GB"
            reasons = "; ".join(rejections)
            raise NoStock(f"no rung of provider.ladder suits {order.task}, which needs {needs}: {reasons}")
        ordered = [Rung(**{key: rung[key] for key in Rung.model_fields}) for rung in self._ladder.order(candidates)]
        return [(rung, offers[rung.gpu, rung.cloud]) for rung in ordered]

    async def _current_offers(self) -> dict[tuple[str, str], Offer]:
        """Return the cloud's offers, by GPU and cloud."""
        state = self._state
        if state.now() - self._offers_fetched_at > _PRICE_CACHE_SECONDS:
            self._offers = await state.backend.offers(state.config.ladder)
            self._offers_fetched_at = state.now()
        return {(offer.gpu, offer.cloud): offer for offer in self._offers}

    def _was_recently_refused(self) -> bool:
        return self._state.now() - self._last_refusal.time < _REFUSAL_PAUSE_SECONDS

    def _is_capped(self, order: Order) -> bool:
        return self._state.orders.payer(order.key).shared() in self._capped_until

    async def _rent_for(self, order: Order) -> bool:
        """Try to rent a pod for a job, and return whether one was rented."""
        failures = self._state.failed_boots
        if len(failures) >= MAX_FAILED_BOOTS and self._state.now() - failures[-1].time < _FAILED_BOOTS_PAUSE_SECONDS:
            message = f"{len(failures)} pods in a row failed to start, the last because {failures[-1].reason}"
            self._fail_unless_a_pod_fits(order, message)
            return False
        try:
            return await self._rent_first_available(order, await self.suitable_rungs(order))
        except NoStock as error:
            self._fail_unless_a_pod_fits(order, str(error))
            return False

    async def _rent_first_available(self, order: Order, choices: Sequence[tuple[Rung, Offer]]) -> bool:
        state = self._state
        payer = state.orders.payer(order.key)
        seconds = order.seconds_to_reserve(state.config)
        exceeded_caps = []
        for rung, offer in choices:
            if state.now() - self._sold_out_at.get(rung, -math.inf) < _RETRY_SECONDS:
                continue
            rental = new_rental(rung, offer.memory_gb, rung.count * offer.usd_per_gpu_hour, payer, state.now())
            if cap := state.rentals.reserve(rental, seconds):
                exceeded_caps.append(cap)
            elif await self._create_pod(rental):
                return True
        if exceeded_caps and state.rentals.live():  # The money that is held for other pods may yet come free.
            self._capped_until[payer.shared()] = state.now() + _RETRY_SECONDS
        elif exceeded_caps and len(exceeded_caps) == len(choices):
            state.orders.fail(order.key, f"{exceeded_caps[0]} does not cover another pod", "over_budget")
        return False

    async def _create_pod(self, rental: Rental) -> bool:
        """Ask the cloud for a pod that has been recorded. Returns False if its rung has no stock."""
        state = self._state
        try:
            pod = await state.backend.create(rental.name, rental.rung)
        except NoStock as error:
            state.rentals.forget(rental.name)
            self._sold_out_at[rental.rung] = state.now()
            self._last_problem = f"{rental.rung.label}: {error}"
            return False
        except (Refused, Throttled):
            state.rentals.forget(rental.name)
            raise
        except Exception as error:  # The record stays, so that `reconcile` finds the pod if it was created.
            raise InfrastructureFault(f"the request for a pod got no clear answer: {error}") from error
        state.rentals.update(rental.name, id=pod.id)
        log.info("pod_created", pod=rental.name, gpu=rental.rung.label, usd_per_hour=rental.usd_per_hour)
        return True

    def _fail_unless_a_pod_fits(self, order: Order, message: str) -> None:
        """Fail a waiting job, unless a pod that is already rented can take it later."""
        if not any(rental.usable and _fits(order, rental) for rental in self._state.rentals.live()):
            self._state.orders.fail(order.key, message)


def _fits(order: Order, rental: Rental) -> bool:
    return order.fits(rental.rung.count, rental.memory_gb)
