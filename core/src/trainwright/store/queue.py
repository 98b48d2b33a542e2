"""The durable queue. A job is queued, running, done, failed (by infrastructure or a budget) or cancelled.

Workers and waiters hold leases, so one that dies is noticed by the others without its help.
"""

import json
import time
from dataclasses import dataclass

from trainwright.jobs.bundle import Bundle, Fault, Progress, Result
from trainwright.store.database import Database
from trainwright.store.ledger import Ledger, Payer

LEASE_SECONDS = 10.0
_WANTED = "EXISTS (SELECT 1 FROM waiters WHERE waiters.job = jobs.key AND waiters.lease > ?)"
_HELD = "key = ? AND worker = ? AND state = 'running'"


@dataclass(frozen=True)
class Claim:
    key: str
    attempt: int
    worker: str
    bundle: Bundle

    @property
    def name(self) -> str:
        """The provider's key. A retry gets a new one, while a job that is taken over keeps its own."""
        return f"{self.key}-{self.attempt}"


class Queue:
    def __init__(self, database: Database, ledger: Ledger) -> None:
        self._db, self._ledger = database, ledger

    def join(self, key: str, waiter: str, provider: str, bundle: Bundle, payer: Payer) -> None:
        """Wait for a job, queueing it unless it is done or under way."""
        with self._db.transaction():
            # Bundles stand apart, since SQLite rewrites a whole row for each lease.
            self._db.execute("INSERT OR IGNORE INTO bundles VALUES (?, ?)", key, bundle.model_dump_json())
            self._db.execute(
                "INSERT INTO jobs (key, provider, state, queued, payer) VALUES (?, ?, 'queued', ?, ?)"
                " ON CONFLICT (key) DO UPDATE SET state = 'queued', provider = excluded.provider,"
                " queued = excluded.queued, payer = excluded.payer, faults = '[]', progress = NULL, result = NULL"
                " WHERE state IN ('failed', 'cancelled')",
                *(key, provider, time.time(), payer.model_dump_json()),
            )
            self._stay(key, waiter, provider)

    def stay(self, key: str, waiter: str, provider: str) -> None:
        """Renew a waiter's lease."""
        with self._db.transaction():
            self._stay(key, waiter, provider)

    def _stay(self, key: str, waiter: str, provider: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO waiters VALUES (?, ?, ?)", key, waiter, _lease())
        self._db.execute("UPDATE jobs SET abandoned = 0 WHERE key = ?", key)
        # The job may have been given up while this waiter slept, or left to a provider that has no worker.
        self._db.execute(
            "UPDATE jobs SET provider = ?, state = 'queued' WHERE key = ? AND (state = 'cancelled' OR"
            " provider != ? AND (state = 'queued' OR state = 'running' AND lease < ?)"
            " AND NOT EXISTS (SELECT 1 FROM workers WHERE workers.provider = jobs.provider AND workers.lease > ?))",
            *(provider, key, provider, time.time(), time.time()),
        )

    def look(self, key: str) -> Result | Progress:
        row = self._db.rows("SELECT state, progress, result FROM jobs WHERE key = ?", key)[0]
        if row["result"]:
            return Result.model_validate_json(row["result"])
        running = row["state"] == "running" and row["progress"]
        return Progress.model_validate_json(row["progress"]) if running else Progress(stage="queued")

    def payer(self, key: str) -> Payer:
        return Payer.model_validate_json(self._db.value("SELECT payer FROM jobs WHERE key = ?", key) or "{}")

    def is_reuse(self, key: str, user: str) -> bool:
        """Whether someone else took this result first."""
        self._db.execute("UPDATE jobs SET first_user = ? WHERE key = ? AND first_user IS NULL", user, key)
        return bool(self._db.value("SELECT first_user != ? FROM jobs WHERE key = ?", user, key))

    def leave(self, key: str, waiter: str) -> None:
        """Stop waiting. When the last waiter leaves, the job is given up."""
        with self._db.transaction():
            self._db.execute("DELETE FROM waiters WHERE job = ? AND id = ?", key, waiter)
            self._db.execute(
                "UPDATE jobs SET abandoned = 1, state = CASE state WHEN 'queued' THEN 'cancelled' ELSE state END"
                f" WHERE key = ? AND state IN ('queued', 'running') AND NOT {_WANTED}",
                *(key, time.time()),
            )

    def report_for_duty(self, worker: str, provider: str, *, standby: bool) -> bool:
        """Renew a worker's leases, and say whether it may claim. One on standby yields to any other."""
        with self._db.transaction():
            self._db.execute("UPDATE jobs SET lease = ? WHERE worker = ? AND state = 'running'", _lease(), worker)
            self._db.execute("DELETE FROM workers WHERE lease < ?", time.time())
            others = self._db.value("SELECT COUNT(*) FROM workers WHERE provider = ? AND id != ?", provider, worker)
            if standby and others:
                self.retire(worker)
                return False
            self._db.execute("INSERT OR REPLACE INTO workers VALUES (?, ?, ?)", worker, provider, _lease())
            return True

    def retire(self, worker: str) -> None:
        self._db.execute("DELETE FROM workers WHERE id = ?", worker)

    def claim(self, worker: str, provider: str, *, only_wanted: bool) -> Claim | None:
        """Take a job whose worker has gone, or else the oldest in the queue."""
        now = time.time()
        query = (
            "SELECT key FROM jobs WHERE provider = ? AND (state = 'queued' OR state = 'running' AND lease < ?"
            f" AND worker != ?) AND (? OR {_WANTED}) ORDER BY state = 'queued', queued LIMIT 1"
        )
        values = (provider, now, worker, not only_wanted, now)
        if self._db.value(query, *values) is None:  # Spares idle workers the write lock.
            return None
        rows = self._db.rows(
            f"UPDATE jobs SET state = 'running', worker = ?, lease = ? WHERE key = ({query})"
            " RETURNING key, attempt, (SELECT bundle FROM bundles WHERE job = key)",
            *(worker, _lease(), *values),
        )
        return next((Claim(row[0], row[1], worker, Bundle.model_validate_json(row[2])) for row in rows), None)

    def holds(self, claim: Claim) -> bool:
        return bool(self._db.value(f"SELECT 1 FROM jobs WHERE {_HELD}", claim.key, claim.worker))

    def abandoned(self, worker: str) -> set[str]:
        sql = "SELECT key FROM jobs WHERE state = 'running' AND worker = ? AND abandoned"
        return {row[0] for row in self._db.rows(sql, worker)}

    def is_wanted(self, key: str) -> bool:
        return bool(self._db.value(f"SELECT {_WANTED} FROM jobs WHERE key = ?", time.time(), key))

    def in_hand(self, provider: str) -> set[str]:
        """The provider's keys of the jobs that have not ended."""
        sql = "SELECT key || '-' || attempt FROM jobs WHERE state IN ('queued', 'running') AND provider = ?"
        return {row[0] for row in self._db.rows(sql, provider)}

    def note(self, claim: Claim, progress: Progress) -> None:
        sql = f"UPDATE jobs SET progress = ? WHERE {_HELD}"
        self._db.execute(sql, progress.model_dump_json(), claim.key, claim.worker)

    def release(self, claim: Claim) -> None:
        """Hand an unfinished job back."""
        sql = f"UPDATE jobs SET state = CASE WHEN abandoned THEN 'cancelled' ELSE 'queued' END WHERE {_HELD}"
        self._db.execute(sql, claim.key, claim.worker)

    def finish(self, claim: Claim, result: Result, seconds: float) -> bool:
        """Record an attempt and its cost together, once. False if the job is another worker's by now."""
        with self._db.transaction():
            rows = self._db.rows(f"SELECT * FROM jobs WHERE {_HELD}", claim.key, claim.worker)
            if not rows:
                return False
            row = rows[0]
            faults: list[str] = json.loads(row["faults"])
            state, settled = _settle(result, faults)
            self._db.execute(
                "UPDATE jobs SET state = ?, result = ?, faults = ?, attempt = attempt + 1, progress = NULL"
                " WHERE key = ?",
                "cancelled" if state == "queued" and row["abandoned"] else state,
                settled.model_dump_json() if settled else None,
                json.dumps([*faults, result.fault.kind] if result.fault else faults),
                claim.key,
            )
            self._ledger.add(
                "job" if claim.bundle.trains else "evaluation" if claim.bundle.job else "baseline",
                result.cost_usd,
                Payer.model_validate_json(row["payer"]),
                input_tokens=result.trained.tokens if result.trained else 0,
                seconds=seconds,
                simulated=result.simulated,
            )
            return True

    def counts(self) -> dict[str, int]:
        return {row[0]: row[1] for row in self._db.rows("SELECT state, COUNT(*) FROM jobs GROUP BY state")}


def _settle(result: Result, earlier: list[str]) -> tuple[str, Result | None]:
    """A fault that may not be the job's is tried once more. A crash that comes again is the job's."""
    fault = result.fault
    if fault is None or fault.kind == "job":
        return "done", result
    if fault.kind in ("infrastructure", "unexplained") and fault.kind not in earlier:
        return "queued", None
    if fault.kind == "unexplained":
        blamed = Fault(kind="job", message=f"it crashed twice: {fault.message}")
        return "done", result.model_copy(update={"fault": blamed})
    return "failed", result


def _lease() -> float:
    return time.time() + LEASE_SECONDS
