"""The durable queue of train and eval requests.

A request is queued, running, done, failed or cancelled. A done request, including one that failed through the job's
own fault, runs again only after `forget_result`. A failed or cancelled request is queued again on demand.

Workers and waiters hold leases that they must renew, so the other processes notice one that has died.
"""

import json
import sqlite3
import time
from dataclasses import dataclass

from trainwright.jobs.bundle import Bundle, evaluation_bundle
from trainwright.jobs.requests import eval_key
from trainwright.jobs.result import Fault, Progress, Result
from trainwright.store.database import Database
from trainwright.store.files import LargeFiles, LostFileError
from trainwright.store.ledger import Ledger, Payer

LEASE_SECONDS = 10.0
_HAS_A_WAITER = "EXISTS (SELECT 1 FROM waiters WHERE waiters.job = jobs.key AND waiters.lease > ?)"
_IS_CLAIMED = "key = ? AND worker = ? AND state = 'running'"


@dataclass(frozen=True)
class Claim:
    """A worker's hold on one attempt at a request."""

    key: str
    attempt: int
    worker: str
    bundle: Bundle
    then_evaluate: str | None = None
    """For a train request: the baseline key of the evaluation that follows it. The bundle holds that one's items."""

    @property
    def provider_key(self) -> str:
        """The key that the provider is given. A retry has a new one, but a takeover by another worker does not."""
        return f"{self.key}-{self.attempt}"


@dataclass(frozen=True)
class QueuedJob:
    """What a provider can learn about a request that it was given."""

    payer: Payer
    attempt: int
    """1 for the first attempt, and higher for a retry."""
    has_worker: bool
    """Whether a live worker is waiting for the result."""


class Queue:
    def __init__(self, database: Database, ledger: Ledger, files: LargeFiles) -> None:
        self._db = database
        self._ledger = ledger
        self._files = files

    # The methods for waiters: the episodes that want a result.

    def join(
        self, key: str, waiter: str, provider: str, bundle: Bundle, payer: Payer, then_evaluate: str | None = None
    ) -> None:
        """Start waiting for a request, and queue it unless it is done or under way."""
        bundle_json = self._files.dump(bundle)  # Storing a data set takes too long to do under the write lock.
        with self._db.transaction():
            # An evaluation that was queued for this waiter has had its tries, even if it has failed by now.
            already_waiting = self._db.value("SELECT 1 FROM waiters WHERE job = ? AND id = ?", key, waiter)
            if not already_waiting:
                # A request that a killed command left in the queue may be for a task that has since been corrected.
                sql = f"UPDATE jobs SET state = 'cancelled' WHERE key = ? AND state = 'queued' AND NOT {_HAS_A_WAITER}"
                self._db.execute(sql, key, time.time())
                self._enqueue(key, provider, bundle_json, payer.model_dump_json(), time.time(), then_evaluate)
            self.keep_waiting(key, waiter, provider)

    def keep_waiting(self, key: str, waiter: str, provider: str) -> None:
        """Renew a waiter's lease."""
        with self._db.transaction():
            self._db.execute("INSERT OR REPLACE INTO waiters VALUES (?, ?, ?)", key, waiter, _new_lease())
            self._db.execute("UPDATE jobs SET abandoned = 0 WHERE key = ?", key)
            # The request may have been cancelled while this waiter slept, or belong to a provider without a worker.
            self._db.execute(
                "UPDATE jobs SET provider = ?, state = 'queued' WHERE key = ? AND (state = 'cancelled' OR"
                " provider != ? AND (state = 'queued' OR state = 'running' AND lease < ?) AND NOT EXISTS"
                " (SELECT 1 FROM workers WHERE workers.provider = jobs.provider AND workers.lease > ?))",
                *(provider, key, provider, time.time(), time.time()),
            )

    def leave(self, waiter: str, key: str | None = None) -> None:
        """Stop waiting for one request, or for all. A request is abandoned when its last waiter leaves."""
        with self._db.transaction():
            sql = "DELETE FROM waiters WHERE id = ? AND (? IS NULL OR job = ?) RETURNING job"
            for (left,) in self._db.rows(sql, waiter, key, key):
                self._db.execute(
                    "UPDATE jobs SET abandoned = 1, state = CASE state WHEN 'queued' THEN 'cancelled' ELSE state END"
                    f" WHERE key = ? AND state IN ('queued', 'running') AND NOT {_HAS_A_WAITER}",
                    *(left, time.time()),
                )

    def status(self, key: str) -> Result | Progress:
        """Return a request's result, or its progress if it has no result yet."""
        row = self._db.rows("SELECT state, progress, result FROM jobs WHERE key = ?", key)[0]
        if row["result"]:
            return Result.model_validate_json(row["result"])
        if row["state"] == "running" and row["progress"]:
            return Progress.model_validate_json(row["progress"])
        return Progress(stage="queued")

    def state(self, key: str) -> str | None:
        """Return a request's state, or None if it was never queued."""
        state: str | None = self._db.value("SELECT state FROM jobs WHERE key = ?", key)
        return state

    def payer(self, key: str) -> Payer:
        return Payer.model_validate_json(self._db.value("SELECT payer FROM jobs WHERE key = ?", key) or "{}")

    def is_reuse(self, key: str, episode: str | None) -> bool:
        """Note that an episode uses a result, and return whether another episode used it first."""
        self._db.execute("UPDATE jobs SET first_user = ? WHERE key = ? AND first_user IS NULL", episode, key)
        return bool(self._db.value("SELECT first_user != ? FROM jobs WHERE key = ?", episode, key))

    def forget_result(self, key: str, result: Result) -> None:
        """Let a done request run again, unless it has a newer result than this one."""
        with self._db.transaction():
            if self.status(key) == result:
                self._db.execute("UPDATE jobs SET state = 'failed', first_user = NULL WHERE key = ?", key)

    def trainings_of(self, episode: str) -> dict[str, str]:
        """Return the state of each train request that an episode pays for, by key."""
        sql = "SELECT key, state FROM jobs WHERE then_evaluate IS NOT NULL AND json_extract(payer, '$.episode') = ?"
        return {row[0]: row[1] for row in self._db.rows(f"{sql} ORDER BY queued", episode)}

    def keys_in_use(self) -> set[str]:
        """Return the requests that are under way or waited for, and the trainings whose weights those evaluate."""
        rows = self._db.rows(
            "SELECT key, json_extract(bundle, '$.adapter_of') FROM jobs JOIN bundles ON job = key"
            f" WHERE state IN ('queued', 'running') OR {_HAS_A_WAITER}",
            time.time(),
        )
        return {key for row in rows for key in row if key}

    # The methods for workers.

    def renew_worker(self, worker: str, provider: str, *, standby: bool) -> bool:
        """Renew a worker's leases, and return whether it may claim requests. A standby worker yields to any other."""
        with self._db.transaction():
            self._db.execute("UPDATE jobs SET lease = ? WHERE worker = ? AND state = 'running'", _new_lease(), worker)
            self._db.execute("DELETE FROM workers WHERE lease < ?", time.time())
            others = self._db.value("SELECT COUNT(*) FROM workers WHERE provider = ? AND id != ?", provider, worker)
            if standby and others:
                self.remove_worker(worker)
                return False
            self._db.execute("INSERT OR REPLACE INTO workers VALUES (?, ?, ?)", worker, provider, _new_lease())
            return True

    def remove_worker(self, worker: str) -> None:
        self._db.execute("DELETE FROM workers WHERE id = ?", worker)

    def claim(self, worker: str, provider: str, *, only_wanted: bool) -> Claim | None:
        """Take over a request whose worker has died, or else take the oldest in the queue.

        If the request's data is lost, that counts as a failed attempt, and None is returned.
        """
        now = time.time()
        next_key = (
            "SELECT key FROM jobs WHERE provider = ? AND (state = 'queued' OR state = 'running' AND lease < ?"
            f" AND worker != ?) AND (? OR {_HAS_A_WAITER}) ORDER BY state = 'queued', queued LIMIT 1"
        )
        values = (provider, now, worker, not only_wanted, now)
        if self._db.value(next_key, *values) is None:  # An idle worker does not take the write lock.
            return None
        rows = self._db.rows(
            f"UPDATE jobs SET state = 'running', worker = ?, lease = ? WHERE key = ({next_key})"
            " RETURNING key, attempt, then_evaluate",
            *(worker, _new_lease(), *values),
        )
        if not rows:
            return None
        key, attempt, then_evaluate = rows[0]
        try:
            return Claim(key, attempt, worker, self.bundle(key), then_evaluate)
        except LostFileError as error:
            with self._db.transaction():
                self._record_attempt(key, Result(fault=Fault(kind="infrastructure", message=str(error))))
            return None

    def bundle(self, key: str) -> Bundle:
        """Return a request's whole bundle. Raises LostFileError."""
        return self._files.load(Bundle, self._db.value("SELECT bundle FROM bundles WHERE job = ?", key))

    def holds(self, claim: Claim) -> bool:
        """Return whether a claim is still valid, or another worker has taken the request over."""
        return bool(self._db.value(f"SELECT 1 FROM jobs WHERE {_IS_CLAIMED}", claim.key, claim.worker))

    def abandoned(self, worker: str) -> set[str]:
        """Return the keys of a worker's requests whose waiters have all left."""
        sql = "SELECT key FROM jobs WHERE state = 'running' AND worker = ? AND abandoned"
        return {row[0] for row in self._db.rows(sql, worker)}

    def is_wanted(self, key: str) -> bool:
        return bool(self._db.value(f"SELECT {_HAS_A_WAITER} FROM jobs WHERE key = ?", time.time(), key))

    def unfinished(self, provider: str) -> set[str]:
        """Return the provider keys of the requests that are queued or running."""
        sql = "SELECT key || '-' || attempt FROM jobs WHERE state IN ('queued', 'running') AND provider = ?"
        return {row[0] for row in self._db.rows(sql, provider)}

    def describe(self, provider_key: str) -> QueuedJob | None:
        key, _, attempt = provider_key.rpartition("-")
        rows = self._db.rows("SELECT payer, state = 'running' AND lease > ? FROM jobs WHERE key = ?", time.time(), key)
        if not rows:
            return None
        return QueuedJob(Payer.model_validate_json(rows[0][0]), int(attempt), has_worker=bool(rows[0][1]))

    def report_progress(self, claim: Claim, progress: Progress) -> None:
        sql = f"UPDATE jobs SET progress = ? WHERE {_IS_CLAIMED}"
        self._db.execute(sql, progress.model_dump_json(), claim.key, claim.worker)

    def release(self, claim: Claim) -> None:
        """Give an unfinished request back to the queue."""
        sql = f"UPDATE jobs SET state = CASE WHEN abandoned THEN 'cancelled' ELSE 'queued' END WHERE {_IS_CLAIMED}"
        self._db.execute(sql, claim.key, claim.worker)

    def finish(self, claim: Claim, result: Result, seconds: float) -> bool:
        """Record an attempt's result and its cost together, once. Returns False if the claim is no longer valid."""
        with self._db.transaction():
            if not self.holds(claim):
                return False
            if claim.then_evaluate and (result.trained or not result.fault):
                self._record_attempt(claim.key, result.model_copy(update={"fault": None, "scores": None}))
                self._follow_with_evaluation(claim.key, claim.bundle, claim.then_evaluate, result)
            else:
                self._record_attempt(claim.key, result)
            self._ledger.add(
                "job" if claim.bundle.trains else "evaluation" if claim.bundle.job else "baseline",
                result.cost_usd,
                self.payer(claim.key),
                input_tokens=result.trained.tokens if result.trained else 0,
                seconds=seconds,
                simulated=result.simulated,
            )
            return True

    def counts(self) -> dict[str, int]:
        """Return the number of requests in each state."""
        return {row[0]: row[1] for row in self._db.rows("SELECT state, COUNT(*) FROM jobs GROUP BY state")}

    # The methods for jobs that were queued in a home of format 1.

    def format_1_keys(self, seed: int, job_toml: str) -> list[str]:
        sql = "SELECT key FROM format_1_jobs WHERE seed = ? AND job_toml = ? ORDER BY rowid"
        return [row[0] for row in self._db.rows(sql, seed, job_toml)]

    def convert_format_1_job(self, key: str, baseline_key: str, result: Result | None) -> None:
        """Turn a job into a train request that an evaluation follows. `result` is given if the job has its scores."""
        with self._db.transaction():
            self._db.execute(
                "UPDATE jobs SET then_evaluate = IFNULL(then_evaluate, ?) WHERE key = ?", baseline_key, key
            )
            if result:
                training = result.model_copy(update={"scores": None})
                self._db.execute("UPDATE jobs SET result = ? WHERE key = ?", training.model_dump_json(), key)
                self._follow_with_evaluation(key, self.bundle(key), baseline_key, result)

    def _enqueue(
        self, key: str, provider: str, bundle_json: str, payer: str, queued: float, then_evaluate: str | None = None
    ) -> bool:
        """Queue a request unless it is done or under way, and return whether it was queued."""
        # A provider may still hold a cancelled attempt. If that one has other items, it must not be taken over.
        changed = self._db.execute(
            "INSERT INTO jobs (key, provider, state, queued, payer, then_evaluate) VALUES (?, ?, 'queued', ?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET state = 'queued', provider = excluded.provider,"
            " queued = excluded.queued, payer = excluded.payer, faults = '[]', progress = NULL, result = NULL,"
            " attempt = attempt + (state = 'cancelled' AND then_evaluate IS NOT excluded.then_evaluate),"
            " then_evaluate = excluded.then_evaluate, abandoned = 0 WHERE state IN ('failed', 'cancelled')",
            *(key, provider, queued, payer, then_evaluate),
        )
        if changed:  # Bundles have a table of their own, because SQLite rewrites a whole row to renew its lease.
            self._db.execute("INSERT OR REPLACE INTO bundles VALUES (?, ?)", key, bundle_json)
        return bool(changed)

    def _follow_with_evaluation(self, train_key: str, bundle: Bundle, baseline_key: str, result: Result) -> None:
        """Queue the evaluation of new weights. If the provider has already attempted it, record that attempt."""
        training = self._row(train_key)
        key = eval_key(baseline_key, train_key, result)
        # The evaluation takes its training's place in the queue, so that it runs before later trainings.
        evaluation = self._files.dump(evaluation_bundle(bundle, train_key))
        is_new = self._enqueue(key, training["provider"], evaluation, training["payer"], training["queued"])
        self._db.execute("INSERT OR IGNORE INTO waiters SELECT ?, id, lease FROM waiters WHERE job = ?", key, train_key)
        if not is_new:
            return
        if result.scores or result.fault:
            self._record_attempt(key, result.model_copy(update={"cost_usd": 0.0}))  # The training bears the cost.
        if training["abandoned"]:
            self._db.execute("UPDATE jobs SET state = 'cancelled' WHERE key = ? AND state = 'queued'", key)

    def _record_attempt(self, key: str, result: Result) -> None:
        row = self._row(key)
        faults: list[str] = json.loads(row["faults"])
        state, final_result = _outcome(result, faults)
        if state == "queued" and row["abandoned"]:
            state = "cancelled"
        if result.fault:
            faults.append(result.fault.kind)
        self._db.execute(
            "UPDATE jobs SET state = ?, result = ?, faults = ?, attempt = attempt + 1, progress = NULL WHERE key = ?",
            *(state, final_result.model_dump_json() if final_result else None, json.dumps(faults), key),
        )

    def _row(self, key: str) -> sqlite3.Row:
        return self._db.rows("SELECT * FROM jobs WHERE key = ?", key)[0]


def _outcome(result: Result, earlier_faults: list[str]) -> tuple[str, Result | None]:
    """Return a request's next state, and its final result if it has one.

    A fault that may not be the job's is tried once more. An unexplained crash that recurs counts as the job's fault.
    """
    fault = result.fault
    if fault is None or fault.kind == "job":
        return "done", result
    if fault.kind in ("infrastructure", "unexplained") and fault.kind not in earlier_faults:
        return "queued", None
    if fault.kind == "unexplained":
        job_fault = Fault(kind="job", message=f"it crashed twice: {fault.message}")
        return "done", result.model_copy(update={"fault": job_fault})
    return "failed", result


def _new_lease() -> float:
    return time.time() + LEASE_SECONDS
