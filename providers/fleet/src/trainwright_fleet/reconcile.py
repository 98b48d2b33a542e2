"""Brings the rentals into line with the cloud's listing, which alone proves that a pod exists or is gone."""

from trainwright import get_logger
from trainwright_fleet.backend import Pod, Throttled
from trainwright_fleet.rentals import NAME_PREFIX, Rental
from trainwright_fleet.state import PoolState

APPEAR_SECONDS = 180
"""How long a requested pod may take to appear in a listing. A pod that appears later is deleted."""

log = get_logger("fleet")


async def reconcile(state: PoolState) -> None:
    """List the cloud's pods, update the rentals to match, and delete the pods that have been retired."""
    asked_at = state.now()
    listed = {pod.name: pod for pod in await state.backend.list() if pod.name.startswith(NAME_PREFIX)}
    with state.home.database.transaction():
        state.listed = {name: pod for name, pod in listed.items() if state.rentals.is_ours(name)}
        state.listed_at = state.now()
        for rental in state.rentals.live():
            if rental.name not in listed and rental.created <= asked_at:
                _record_missing_pod(state, rental)
        for pod in state.listed.values():
            _record_listed_pod(state, state.rentals.get(pod.name), pod)
    await _delete_retired_pods(state)


async def _delete_retired_pods(state: PoolState) -> None:
    for rental in state.rentals.live():
        if rental.state == "ending" and rental.id:
            state.rentals.update(rental.name, ends=rental.ends or state.now())
            try:
                await state.backend.delete(rental.id)
            except Throttled:
                raise
            except Exception as error:
                log.warning("a pod is not deleted yet", pod=rental.name, cause=str(error))


def _record_listed_pod(state: PoolState, rental: Rental, pod: Pod) -> None:
    price = pod.usd_per_hour or rental.usd_per_hour
    # A pod that was believed to be gone has appeared after all, so it must be deleted.
    new_state = "ending" if rental.state == "ended" else rental.state
    state.rentals.update(pod.name, id=pod.id, seen=state.now(), ends=None, usd_per_hour=price, state=new_state)
    if pod.stopped:
        state.retire_failed_pod(pod.name, "the pod's container stopped")
    elif not rental.rung.allows(price):
        state.retire_failed_pod(pod.name, f"the pod costs ${price:g} an hour, which is over its rung's cap")


def _record_missing_pod(state: PoolState, rental: Rental) -> None:
    now = state.now()
    if rental.seen is None:
        if now - rental.created > APPEAR_SECONDS:
            state.rentals.update(rental.name, ends=rental.ends or _estimate_end(state, rental))
            state.retire_failed_pod(rental.name, "the pod never appeared")
            state.rentals.transition(rental.name, "ended", now)
    elif rental.ends is None:  # One listing can be wrong, so a pod counts as lost only when a second one agrees.
        state.rentals.update(rental.name, ends=_estimate_end(state, rental))
    elif rental.usable:
        state.retire_failed_pod(rental.name, "the pod was lost")
    else:
        state.rentals.transition(rental.name, "ended", now)


def _estimate_end(state: PoolState, rental: Rental) -> float:
    """Estimate when a missing pod stopped costing money.

    This is the time at which its watchdog would have deleted it. If that time is still to come, the estimate is halfway
    between now and when the pod was last seen.
    """
    last_seen = rental.seen or rental.created
    order = state.orders.get(rental.job)
    # The watchdog counts from the end of a job or from the controller's last call, and nobody calls an idle pod.
    job_end = order.expected_end if order else 0
    last_activity = rental.since if rental.state == "idle" else max(last_seen, job_end)
    watchdog_due = max(last_seen, last_activity + 60 * state.config.hold_minutes)
    return watchdog_due if watchdog_due < state.now() else (last_seen + state.now()) / 2
