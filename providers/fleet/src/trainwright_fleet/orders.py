"""The jobs that a fleet has been given. Any worker may add one, and the process that runs the pool takes them."""

import functools
import math
import shutil
import time
from pathlib import Path
from typing import Any, Literal

from trainwright.jobs.bundle import Bundle
from trainwright.jobs.folder import JobFolder
from trainwright.jobs.result import Fault, Progress
from trainwright.store.home import Home
from trainwright.store.ledger import Payer
from trainwright.stored import Stored
from trainwright_fleet.config import FleetConfig

MOST_PODS_A_JOB = 3
# A card sold as 24 GB is listed as 24, and some as a little less than their name.
_LISTED_SHARE = 0.92


class Order(Stored):
    key: str
    task: str
    gpus: int
    memory_gb: float
    train_seconds: float
    since: float
    """When it last began to wait for a pod."""
    state: Literal["waiting", "running", "ended"] = "waiting"
    progress: Progress = Progress(stage="waiting for a pod")
    expected_end: float = 0
    """By its latest progress."""
    losses: int = 0
    fault: Fault | None = None
    """Why it ended without the runner's own result."""
    only_scores: bool = False
    """A chosen experiment is scored whatever its episode has spent."""
    experiment_of: str | None = None
    """The episode, if it may have other jobs."""
    usd_held: float = 0

    def fits(self, count: int, memory_gb: float) -> bool:
        return count >= self.gpus and memory_gb >= self.memory_gb * _LISTED_SHARE

    def most_seconds(self, config: FleetConfig) -> float:
        return self.train_seconds + 60 * config.overhead_minutes

    def seconds_with_a_boot(self, config: FleetConfig) -> float:
        """An experiment's training counts twice, so that it leaves enough to score its episode's answer."""
        return 60 * config.boot_minutes + self.most_seconds(config) + self.train_seconds * bool(self.experiment_of)


_read = functools.lru_cache(maxsize=256)(Order.model_validate_json)
"""The pool reads the same few records on every round."""


class Orders:
    def __init__(self, home: Home, provider: str, folder: Path) -> None:
        self._home, self._db, self._provider, self._folder = home, home.database, provider, folder

    def add(self, key: str, bundle: Bundle, now: float) -> None:
        if not self.get(key):
            self.folder(key).prepare(bundle)
            limits = bundle.task.limits
            order = Order(
                key=key,
                task=bundle.task.name,
                gpus=bundle.gpus,
                memory_gb=limits.gpu_memory_gb,
                train_seconds=0 if bundle.adapter_of else limits.train_seconds,
                since=now,
                only_scores=bool(bundle.adapter_of),
                experiment_of=self.payer(key).episode if bundle.task.max_jobs > 1 else None,
            )
            if self.usd_left(order) + sum(self._held_beside(order)) <= 0:
                order = order.model_copy(update={"state": "ended", "fault": self.out_of_money(order)})
            row = (self._provider, key, _queue_key(key), order.state, order.model_dump_json())
            self._db.execute("INSERT OR IGNORE INTO pod_jobs VALUES (?, ?, ?, ?, ?)", *row)

    def get(self, key: str | None) -> Order | None:
        record = self._db.value("SELECT record FROM pod_jobs WHERE provider = ? AND key = ?", self._provider, key)
        return _read(record) if record else None

    def keys(self) -> list[str]:
        return [row[0] for row in self._db.rows("SELECT key FROM pod_jobs WHERE provider = ?", self._provider)]

    def waiting(self) -> list[Order]:
        """Oldest first. One whose worker has died is left out, so that nothing is rented for a crashed run."""
        rows = self._db.rows(
            "SELECT record FROM pod_jobs LEFT JOIN jobs ON jobs.key = job"
            " WHERE pod_jobs.provider = ? AND pod_jobs.state = 'waiting'"
            " AND (jobs.key IS NULL OR jobs.state = 'running' AND lease > ?) ORDER BY pod_jobs.rowid",
            *(self._provider, time.time()),
        )
        return [order for row in rows if not self.must_wait(order := _read(row[0]))]

    def must_wait(self, order: Order) -> bool:
        """Whether its episode's running jobs hold so much of the episode's money that another like them cannot run."""
        held = self._held_beside(order)
        return bool(held) and max(held) > self.usd_left(order)

    def _held_beside(self, order: Order) -> list[float]:
        sql = "SELECT record FROM pod_jobs WHERE provider = ? AND state = 'running'"
        running = [_read(row[0]) for row in self._db.rows(sql, self._provider)] if order.experiment_of else []
        return [other.usd_held for other in running if other.experiment_of == order.experiment_of]

    def change(self, key: str | None, was: str, **changes: Any) -> bool:
        """False if it is gone, or no longer in the state `was`."""
        with self._db.transaction():
            if not (order := self.get(key)) or order.state != was:
                return False
            order = order.model_copy(update=changes)
            sql = "UPDATE pod_jobs SET state = ?, record = ? WHERE provider = ? AND key = ?"
            return bool(self._db.execute(sql, order.state, order.model_dump_json(), self._provider, key))

    def fail(self, key: str, message: str, kind: Literal["infrastructure", "over_budget"] = "infrastructure") -> None:
        self.change(key, "waiting", state="ended", fault=Fault(kind=kind, message=message))

    def lose_pod(self, key: str | None, was: str, reason: str, now: float) -> None:
        """Wait for another pod, unless too many have failed this job."""
        if order := self.get(key):
            if order.losses + 1 < MOST_PODS_A_JOB:
                waiting = Progress(stage="waiting for another pod")
                self.change(key, was, state="waiting", losses=order.losses + 1, progress=waiting, since=now)
            else:
                fault = Fault(kind="infrastructure", message=f"{MOST_PODS_A_JOB} pods failed it, the last as {reason}")
                self.change(key, was, state="ended", fault=fault)

    def remove(self, key: str) -> None:
        self._db.execute("DELETE FROM pod_jobs WHERE provider = ? AND key = ?", self._provider, key)
        shutil.rmtree(self._folder / key, ignore_errors=True)

    def payer(self, key: str) -> Payer:
        return self._home.queue.payer(_queue_key(key))

    def usd_left(self, order: Order) -> float:
        """Of its episode's budget. A baseline is no episode's."""
        payer = self.payer(order.key)
        if not payer.episode or order.only_scores:
            return math.inf
        taken = [*self._home.ledger.episode_kinds(payer.episode).values(), *self._held_beside(order)]
        return payer.budget.episode_usd - sum(taken)

    def out_of_money(self, order: Order) -> Fault:
        """It counts against the agent only if no failed pod took a part of the money."""
        payer = self.payer(order.key)
        message = f"budget.episode_usd = {payer.budget.episode_usd:g} ran out before the job ended"
        tried_before = not order.experiment_of or order.losses or not order.key.endswith("-1")
        if tried_before and "pod_job" in self._home.ledger.episode_kinds(payer.episode):
            return Fault(kind="infrastructure", message=f"{message}, after a failed pod had used some of it")
        return Fault(kind="episode_budget", message=message)

    def folder(self, key: str) -> JobFolder:
        return JobFolder(self._folder / key)

    def bundle(self, key: str) -> Bundle:
        return Bundle.model_validate_json(self.folder(key).bundle.read_bytes())


def _queue_key(key: str) -> str:
    return key.rpartition("-")[0]
