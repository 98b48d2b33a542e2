"""Holds our records to the cloud's listing. Only a listing makes a pod count as there, or as gone."""

from trainwright.log import get_logger
from trainwright_fleet.backend import Pod, Throttled
from trainwright_fleet.rentals import PREFIX, Rental
from trainwright_fleet.site import Site

APPEARING_SECONDS = 180
"""How long a pod that was asked for may take to be listed. One that comes later is deleted."""

log = get_logger("fleet")


async def roll_call(site: Site) -> None:
    """List the pods, settle our records, and delete those that are on their way out."""
    asked = site.now()
    listed = {pod.name: pod for pod in await site.backend.list() if pod.name.startswith(PREFIX)}
    with site.home.database.transaction():
        site.listed = {name: pod for name, pod in listed.items() if site.rentals.find(name)}
        site.listed_at = site.now()
        for rental in site.rentals.live():
            if rental.name not in listed and rental.created <= asked:
                _absent(site, rental)
        for pod in site.listed.values():
            _present(site, site.rentals.get(pod.name), pod)
    for rental in site.rentals.live():
        if rental.state == "ending" and rental.id:
            site.rentals.update(rental.name, ends=rental.ends or site.now())
            try:
                await site.backend.delete(rental.id)
            except Throttled:
                raise
            except Exception as error:
                log.warning("a pod is not deleted yet", pod=rental.name, cause=str(error))


def _present(site: Site, rental: Rental, pod: Pod) -> None:
    price = pod.usd_per_hour or rental.usd_per_hour
    state = "ending" if rental.state == "ended" else rental.state
    site.rentals.update(pod.name, id=pod.id, seen=site.now(), ends=None, usd_per_hour=price, state=state)
    if pod.stopped:
        site.give_up(pod.name, "its container stopped")
    elif not rental.rung.allows(price):
        site.give_up(pod.name, f"it costs ${price:g} an hour, over its rung's cap")


def _absent(site: Site, rental: Rental) -> None:
    now = site.now()
    if rental.seen is None:
        if now - rental.created > APPEARING_SECONDS:
            site.rentals.update(rental.name, ends=rental.ends or _probable_end(site, rental))
            site.give_up(rental.name, "it never appeared")
            site.rentals.move(rental.name, "ended", now)
    elif rental.ends is None:  # One listing can be wrong, so it takes a second.
        site.rentals.update(rental.name, ends=_probable_end(site, rental))
    elif rental.usable:
        site.give_up(rental.name, "it was lost")
    else:
        site.rentals.move(rental.name, "ended", now)


def _probable_end(site: Site, rental: Rental) -> float:
    """When its watchdog would have deleted it, if that is past. Otherwise halfway since it was last seen."""
    seen, order = rental.seen or rental.created, site.orders.get(rental.job)
    # The watchdog counts from a job's end or the controller's last call, and nobody calls an idle pod.
    heard = rental.since if rental.state == "idle" else max(seen, order.expected_end if order else 0)
    by_watchdog = max(seen, heard + 60 * site.config.hold_minutes)
    return by_watchdog if by_watchdog < site.now() else (seen + site.now()) / 2
