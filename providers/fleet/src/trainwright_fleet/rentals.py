"""The record of every pod that was asked for. Each change of state is one transaction with its ledger entry.

A pod is in `boot`, `idle` or `job`, then `ending` until a listing no longer shows it, and then `ended`.
"""

import functools
import secrets
from typing import Any, Literal

from trainwright.log import get_logger
from trainwright.store.home import Home
from trainwright.store.ledger import Payer
from trainwright.stored import Stored
from trainwright_fleet.config import FleetConfig, Rung
from trainwright_fleet.orders import Orders

PREFIX = "trainwright-"
_DELETION_SECONDS = 120
_KINDS = {"boot": "pod_boot", "job": "pod_job", "idle": "pod_idle", "ending": "pod_idle"}

log = get_logger("fleet")


class Rental(Stored):
    name: str
    rung: Rung
    memory_gb: float
    usd_per_hour: float
    payer: Payer
    created: float
    since: float
    """The time before this is in the ledger."""
    state: Literal["boot", "idle", "job", "ending", "ended"] = "boot"
    id: str | None = None
    """One that the cloud never named costs nothing."""
    seen: float | None = None
    """When it was last listed."""
    ends: float | None = None
    """When it probably stopped costing money, once it was deleted or missed."""
    boot_seconds: float = 0
    job: str | None = None
    due: float = 0
    """When its job is stopped."""
    reason: str | None = None

    @property
    def usable(self) -> bool:
        return self.state in ("boot", "idle", "job")

    def usd(self, seconds: float) -> float:
        return self.usd_per_hour * seconds / 3600


_read = functools.lru_cache(maxsize=256)(Rental.model_validate_json)
"""The pool reads the same few records on every round."""


class Rentals:
    def __init__(self, home: Home, provider: str, orders: Orders, config: FleetConfig, *, simulated: bool) -> None:
        self._db, self._ledger, self._provider = home.database, home.ledger, provider
        self._orders, self._config, self._simulated = orders, config, simulated

    def live(self) -> list[Rental]:
        rows = self._db.rows("SELECT record FROM pods WHERE provider = ? AND live = 1 ORDER BY rowid", self._provider)
        return [_read(row[0]) for row in rows]

    def find(self, name: str) -> Rental | None:
        """Only a pod that has a record here is ours."""
        record = self._db.value("SELECT record FROM pods WHERE provider = ? AND name = ?", self._provider, name)
        return _read(record) if record else None

    def get(self, name: str) -> Rental:
        return _read(self._db.value("SELECT record FROM pods WHERE name = ?", name))

    def draft(self, rung: Rung, memory_gb: float, usd_per_hour: float, payer: Payer, now: float) -> Rental:
        details = {"rung": rung, "memory_gb": memory_gb, "usd_per_hour": usd_per_hour, "payer": payer.shared()}
        return Rental.model_validate({"name": PREFIX + secrets.token_hex(8), "created": now, "since": now, **details})

    def refusal(self, rental: Rental, seconds: float, payer: Payer) -> str | None:
        """The cap that forbids keeping the pod this long after `rental.since`."""
        return self._ledger.refusal(rental.name, self._at_most(rental, seconds), payer, simulated=self._simulated)

    def intend(self, rental: Rental, seconds: float) -> str | None:
        """Record a pod before it is asked for, or name the cap that forbids it."""
        with self._db.transaction():
            if not (cap := self.refusal(rental, seconds, rental.payer)):
                self._save(rental, seconds)
            return cap

    def forget(self, name: str) -> None:
        """For a pod that was certainly not made."""
        with self._db.transaction():
            self._db.execute("DELETE FROM pods WHERE name = ?", name)
            self._ledger.release(name)

    def update(self, name: str, **changes: Any) -> None:
        with self._db.transaction():
            self._save(self.get(name).model_copy(update=changes))

    def move(self, name: str, state: str, now: float, seconds: float = 0, **changes: Any) -> bool:
        """Bill the state that ends, and hold the money for `seconds` of the next. False if the pod is leaving."""
        with self._db.transaction():
            rental = self.get(name)
            if not (rental.usable or (rental.state, state) == ("ending", "ended")):
                return False
            until = max(rental.since, min(now, rental.ends or now)) if rental.id else rental.since
            if spent := until - rental.since:
                payer = rental.payer if rental.state == "job" else rental.payer.shared()
                details: dict[str, Any] = {"seconds": spent, "gpu": rental.rung.label, "simulated": self._simulated}
                self._ledger.add(_KINDS[rental.state], rental.usd(spent), payer, **details)
                self._db.execute(
                    "INSERT INTO pod_spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    *(name, self._provider, rental.rung.label, _KINDS[rental.state].removeprefix("pod_")),
                    *(rental.since, until, rental.usd(spent), payer.episode, self._simulated),
                )
            self._save(rental.model_copy(update={"state": state, "since": until, "job": None, **changes}), seconds)
            return True

    def retire(self, name: str, reason: str, now: float) -> None:
        """Have the pod deleted. Its job waits for another."""
        with self._db.transaction():
            job = self.get(name).job
            if self.move(name, "ending", now, reason=reason):
                self._orders.lose_pod(job, "running", reason, now)
                log.info("pod_retired", pod=name, cause=reason, job=job)

    def _save(self, rental: Rental, seconds: float | None = None) -> None:
        self._db.execute(
            "INSERT INTO pods VALUES (?, ?, ?, ?)"
            " ON CONFLICT DO UPDATE SET live = excluded.live, record = excluded.record",
            *(rental.name, self._provider, rental.state != "ended", rental.model_dump_json()),
        )
        if rental.state == "ended":
            self._ledger.release(rental.name)
        elif seconds is not None:
            self._ledger.hold(rental.name, self._at_most(rental, seconds), rental.payer, simulated=self._simulated)

    def _at_most(self, rental: Rental, seconds: float) -> float:
        return rental.usd(seconds + self._config.idle_seconds(float("inf")) + _DELETION_SECONDS)
