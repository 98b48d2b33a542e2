"""The records of the pods that a fleet has asked for, which are called rentals.

A pod moves between the states `boot`, `idle` and `job`. It is then `ending` until a listing no longer shows it, and
finally `ended`. Each change of state is one transaction together with its ledger entry.
"""

import functools
import math
import secrets
from typing import Any, Literal

from trainwright import Home, Payer, Stored, get_logger
from trainwright_fleet.config import FleetConfig, Rung
from trainwright_fleet.orders import Orders

NAME_PREFIX = "trainwright-"
_DELETION_SECONDS = 120
"""The time that is budgeted for deleting a pod."""
_BILLED_AS = {"boot": "boot", "job": "job", "idle": "idle", "ending": "idle"}

RentalState = Literal["boot", "idle", "job", "ending", "ended"]

log = get_logger("fleet")


class Rental(Stored):
    """One pod's price and state. The field names are part of the home's format."""

    name: str
    rung: Rung
    memory_gb: float
    usd_per_hour: float
    payer: Payer
    created: float
    since: float
    """When the current state began. The time before this is already in the ledger."""
    state: RentalState = "boot"
    id: str | None = None
    """The cloud's id for the pod. A pod that never got an id costs nothing."""
    seen: float | None = None
    """When a listing last showed the pod."""
    ends: float | None = None
    """When the pod probably stopped costing money. This is set once it is deleted or is missing from a listing."""
    boot_seconds: float = 0
    job: str | None = None
    """The key of the order that the pod is running."""
    due: float = 0
    """When the pod's job will be stopped."""
    reason: str | None = None
    """Why the pod was retired."""

    @property
    def usable(self) -> bool:
        """Whether the pod has not been retired."""
        return self.state in ("boot", "idle", "job")

    def usd(self, seconds: float) -> float:
        """Return what the pod costs for this many seconds."""
        return self.usd_per_hour * seconds / 3600


# The pool reads the same few records on every round.
_parse_rental = functools.lru_cache(maxsize=256)(Rental.model_validate_json)


def new_rental(rung: Rung, memory_gb: float, usd_per_hour: float, payer: Payer, now: float) -> Rental:
    """Return a rental with a new name, which is not yet recorded. A pod's boot belongs to no single episode."""
    return Rental(
        name=NAME_PREFIX + secrets.token_hex(8),
        rung=rung,
        memory_gb=memory_gb,
        usd_per_hour=usd_per_hour,
        payer=payer.shared(),
        created=now,
        since=now,
    )


class Rentals:
    """The rentals of one provider. It bills their time to the ledger, and holds money for the time still to come."""

    def __init__(self, home: Home, provider: str, orders: Orders, config: FleetConfig, *, simulated: bool) -> None:
        self._db = home.database
        self._ledger = home.ledger
        self._provider = provider
        self._orders = orders
        self._config = config
        self._simulated = simulated

    def live(self) -> list[Rental]:
        """Return the rentals that have not ended, oldest first."""
        rows = self._db.rows("SELECT record FROM pods WHERE provider = ? AND live = 1 ORDER BY rowid", self._provider)
        return [_parse_rental(row[0]) for row in rows]

    def is_ours(self, name: str) -> bool:
        """Return whether this home asked for the pod. The fleet never touches any other pod."""
        return bool(self._db.value("SELECT 1 FROM pods WHERE provider = ? AND name = ?", self._provider, name))

    def get(self, name: str) -> Rental:
        return _parse_rental(self._db.value("SELECT record FROM pods WHERE name = ?", name))

    def exceeded_cap(self, rental: Rental, seconds: float, payer: Payer) -> str | None:
        """Return the cap of the run or the home that forbids using the pod for `seconds` after `rental.since`."""
        return self._ledger.refusal(rental.name, self._max_usd(rental, seconds), payer, simulated=self._simulated)

    def reserve(self, rental: Rental, seconds: float) -> str | None:
        """Record a pod and hold its money before the cloud is asked for it, or return the cap that forbids this."""
        with self._db.transaction():
            cap = self.exceeded_cap(rental, seconds, rental.payer)
            if not cap:
                self._save(rental, seconds)
            return cap

    def forget(self, name: str) -> None:
        """Delete the record of a pod that was certainly not created, and release its money."""
        with self._db.transaction():
            self._db.execute("DELETE FROM pods WHERE name = ?", name)
            self._ledger.release(name)

    def update(self, name: str, **changes: Any) -> None:
        """Change a rental's fields without billing anything."""
        with self._db.transaction():
            self._save(self.get(name).model_copy(update=changes))

    def transition(self, name: str, state: RentalState, now: float, seconds: float = 0, **changes: Any) -> bool:
        """Bill the pod's current state, and hold money for `seconds` of the new state.

        Returns False, and changes nothing, if the pod has been retired. Such a pod can only become `ended`.
        """
        with self._db.transaction():
            rental = self.get(name)
            is_confirmed_gone = rental.state == "ending" and state == "ended"
            if not (rental.usable or is_confirmed_gone):
                return False
            until = rental.since
            if rental.id:
                until = max(rental.since, min(now, rental.ends or now))
            if until > rental.since:
                self._bill(rental, until)
            self._save(rental.model_copy(update={"state": state, "since": until, "job": None, **changes}), seconds)
            return True

    def retire(self, name: str, reason: str, now: float) -> None:
        """Mark a pod for deletion, and take its job away from it."""
        with self._db.transaction():
            job = self.get(name).job
            if self.transition(name, "ending", now, reason=reason):
                self._orders.lose_pod(job, "running", reason, now)
                log.info("pod_retired", pod=name, cause=reason, job=job)

    def _bill(self, rental: Rental, until: float) -> None:
        seconds = until - rental.since
        usd = rental.usd(seconds)
        activity = _BILLED_AS[rental.state]
        gpu = rental.rung.label
        payer = rental.payer if rental.state == "job" else rental.payer.shared()
        self._ledger.add(f"pod_{activity}", usd, payer, seconds=seconds, gpu=gpu, simulated=self._simulated)
        span = (rental.name, self._provider, gpu, activity, rental.since, until, usd, payer.episode, self._simulated)
        self._db.execute("INSERT INTO pod_spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", *span)

    def _save(self, rental: Rental, seconds_to_hold: float | None = None) -> None:
        self._db.execute(
            "INSERT INTO pods VALUES (?, ?, ?, ?)"
            " ON CONFLICT DO UPDATE SET live = excluded.live, record = excluded.record",
            *(rental.name, self._provider, rental.state != "ended", rental.model_dump_json()),
        )
        if rental.state == "ended":
            self._ledger.release(rental.name)
        elif seconds_to_hold is not None:
            usd = self._max_usd(rental, seconds_to_hold)
            self._ledger.hold(rental.name, usd, rental.payer, simulated=self._simulated)

    def _max_usd(self, rental: Rental, seconds: float) -> float:
        """Return the cost of using the pod for `seconds`, then idling for as long as possible, then deleting it."""
        return rental.usd(seconds + self._config.idle_seconds(math.inf) + _DELETION_SECONDS)
