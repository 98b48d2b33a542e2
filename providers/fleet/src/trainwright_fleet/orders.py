"""The records of the jobs that a fleet has been given, which are called orders.

Any worker may add an order. The process that runs the pool assigns the orders to pods.
"""

import contextlib
import functools
import math
import shutil
import time
from pathlib import Path
from typing import Any, Literal

from trainwright import (
    Bundle,
    Fault,
    Home,
    JobFolder,
    Payer,
    Progress,
    Result,
    Stored,
    Trained,
    TrainwrightError,
    gpu_is_large_enough,
    write_atomically,
)
from trainwright_fleet.config import FleetConfig

MAX_PODS_PER_JOB = 3
_KEEP_CANCELLED_SECONDS = 7 * 24 * 3600
"""How long the finished training of a cancelled job is kept, in case the job is requested again."""

OrderState = Literal["waiting", "running", "ended"]


class Order(Stored):
    """One job's needs and state. The field names are part of the home's format."""

    key: str
    task: str
    gpus: int
    memory_gb: float
    train_seconds: float
    since: float
    """When the job last began to wait for a pod."""
    state: OrderState = "waiting"
    progress: Progress = Progress(stage="waiting for a pod")
    expected_end: float = 0
    """When the job will end, according to its latest progress."""
    losses: int = 0
    """The number of pods that have failed this job."""
    fault: Fault | None = None
    """Why the job ended without a result from the runner."""
    only_scores: bool = False
    """Whether this is the final scoring of finished weights, which runs whatever its episode has spent."""
    experiment_of: str | None = None
    """The job's episode, if that episode may have other jobs."""
    usd_held: float = 0
    """The most that the job can cost on its current pod."""
    evaluation_interrupted: bool = False
    """Whether the job ended during its evaluation, so that its outputs are those that were saved after training."""
    checkpoint_folder: str | None = None
    """The bundle's `checkpoint_folder`. It is relative to the home if it is inside it, because a home may be moved."""

    def fits(self, count: int, memory_gb: float) -> bool:
        """Return whether the job can run on `count` GPUs with this much memory each."""
        return count >= self.gpus and gpu_is_large_enough(memory_gb, self.memory_gb)

    def max_seconds(self, config: FleetConfig) -> float:
        """Return the longest time that the job may occupy a pod."""
        return self.train_seconds + 60 * config.overhead_minutes

    def seconds_to_reserve(self, config: FleetConfig) -> float:
        """Return the time that the budget must cover before a new pod is rented for the job.

        An experiment's training counts twice, so that enough money remains to score the episode's submission.
        """
        seconds = 60 * config.boot_minutes + self.max_seconds(config)
        if self.experiment_of:
            seconds += self.train_seconds
        return seconds


# The pool reads the same few records on every round.
_parse_order = functools.lru_cache(maxsize=256)(Order.model_validate_json)


class Orders:
    """The orders of one provider, with their files and their episodes' budgets."""

    def __init__(self, home: Home, provider: str, folder: Path) -> None:
        self._home = home
        self._db = home.database
        self._provider = provider
        self._jobs_folder = folder / "jobs"
        self._cancelled_folder = folder / "cancelled"

    def add(self, key: str, bundle: Bundle, now: float) -> None:
        """Record a job, unless its key is known. A job that needs no pod, or cannot pay for one, ends at once."""
        if self.get(key):
            return
        # Many jobs may wait at once, so their folders must not each hold a copy of the data set.
        self.folder(key).prepare(bundle.model_copy(update={"job": None, "items": ()}))
        write_atomically(self.folder(key).bundle, self._home.dump_bundle(bundle))
        limits = bundle.task.limits
        order = Order(
            key=key,
            task=bundle.task.name,
            gpus=bundle.gpus,
            memory_gb=bundle.least_gpu_memory_gb,
            train_seconds=0 if bundle.adapter_of else limits.train_seconds,
            since=now,
            only_scores=bundle.adapter_of is not None and bundle.split != "dev",
            experiment_of=self.payer(key).episode if bundle.task.max_jobs > 1 else None,
            checkpoint_folder=self._relative_to_home(bundle.checkpoint_folder) if bundle.checkpoint_folder else None,
        )
        with contextlib.suppress(FileNotFoundError):
            (self._cancelled_folder / key).rename(self.saved_training(key).path)
        if self.has_saved_training(key):
            order = order.model_copy(update=_interrupted_evaluation("the job was cancelled"))
        elif self.usd_left(order) + sum(self._usd_held_by_episode(order)) <= 0:
            order = order.model_copy(update={"state": "ended", "fault": self.out_of_money_fault(order)})
        # Nothing reads the column `job`, but the released table requires a value.
        row = (self._provider, key, key, order.state, order.model_dump_json())
        self._db.execute("INSERT OR IGNORE INTO pod_jobs VALUES (?, ?, ?, ?, ?)", *row)

    def get(self, key: str | None) -> Order | None:
        record = self._db.value("SELECT record FROM pod_jobs WHERE provider = ? AND key = ?", self._provider, key)
        return _parse_order(record) if record else None

    def all_keys(self) -> list[str]:
        return [row[0] for row in self._db.rows("SELECT key FROM pod_jobs WHERE provider = ?", self._provider)]

    def waiting(self) -> list[Order]:
        """Return the orders that may be given a pod now, oldest first.

        An order whose worker has died is left out, so that nothing is rented for a run that has crashed.
        """
        orders = []
        for order in self._in_state("waiting"):
            queued = self._home.queued_job(order.key)
            if (queued is None or queued.has_worker) and not self.must_wait_for_money(order):
                orders.append(order)
        return orders

    def update(self, key: str | None, expected_state: OrderState, **changes: Any) -> bool:
        """Change an order's fields. Returns False, and changes nothing, if it is gone or in another state."""
        with self._db.transaction():
            order = self.get(key)
            if order is None or order.state != expected_state:
                return False
            order = order.model_copy(update=changes)
            sql = "UPDATE pod_jobs SET state = ?, record = ? WHERE provider = ? AND key = ?"
            return bool(self._db.execute(sql, order.state, order.model_dump_json(), self._provider, key))

    def fail(self, key: str, message: str, kind: Literal["infrastructure", "over_budget"] = "infrastructure") -> None:
        """End a waiting order with a fault."""
        self.update(key, "waiting", state="ended", fault=Fault(kind=kind, message=message))

    def lose_pod(self, key: str | None, expected_state: OrderState, reason: str, now: float) -> None:
        """Let a job wait for another pod, unless it has finished training or too many pods have failed it."""
        order = self.get(key)
        if order is None:
            return
        if self.has_saved_training(order.key):  # The worker stores the weights, and queues only the evaluation again.
            self.update(key, expected_state, **_interrupted_evaluation(reason))
        elif order.losses + 1 < MAX_PODS_PER_JOB:
            progress = Progress(stage="waiting for another pod")
            self.update(key, expected_state, state="waiting", losses=order.losses + 1, progress=progress, since=now)
        else:
            message = f"{MAX_PODS_PER_JOB} pods failed this job, the last because {reason}"
            self.update(key, expected_state, state="ended", fault=Fault(kind="infrastructure", message=message))

    def remove(self, key: str) -> None:
        """Delete an order and its files. If it was evaluating, keep its finished training for a later `add`."""
        with self._db.transaction():
            order = self.get(key)
            if order and order.state == "running" and self.has_saved_training(key):
                self._keep_cancelled_training(key)
            self._db.execute("DELETE FROM pod_jobs WHERE provider = ? AND key = ?", self._provider, key)
        shutil.rmtree(self.folder(key).path, ignore_errors=True)

    def _in_state(self, state: OrderState) -> list[Order]:
        sql = "SELECT record FROM pod_jobs WHERE provider = ? AND state = ? ORDER BY rowid"
        return [_parse_order(row[0]) for row in self._db.rows(sql, self._provider, state)]

    # The episode's budget.

    def payer(self, key: str) -> Payer:
        queued = self._home.queued_job(key)
        return queued.payer if queued else Payer()

    def usd_left(self, order: Order) -> float:
        """Return what remains of the episode's budget. Baselines and final scorings are not limited by that budget."""
        payer = self.payer(order.key)
        if not payer.episode or order.only_scores:
            return math.inf
        spent = self._home.ledger.episode_kinds(payer.episode).values()
        return payer.budget.episode_usd - sum([*spent, *self._usd_held_by_episode(order)])

    def must_wait_for_money(self, order: Order) -> bool:
        """Return whether the episode's running jobs hold so much of its budget that another like them cannot run."""
        held = self._usd_held_by_episode(order)
        return bool(held) and max(held) > self.usd_left(order)

    def out_of_money_fault(self, order: Order) -> Fault:
        """Return the fault for a spent budget. It counts against the agent only if no failed pod took some money."""
        payer = self.payer(order.key)
        queued = self._home.queued_job(order.key)
        message = f"budget.episode_usd = {payer.budget.episode_usd:g} ran out before the job ended"
        is_retry = order.losses > 0 or (queued is not None and queued.attempt > 1)
        # In an episode with a single job, any earlier pod time must have been a failed try of that job.
        may_follow_a_failure = is_retry or not order.experiment_of
        if may_follow_a_failure and "pod_job" in self._home.ledger.episode_kinds(payer.episode):
            return Fault(kind="infrastructure", message=f"{message}, after a failed pod had used some of it")
        return Fault(kind="episode_budget", message=message)

    def _usd_held_by_episode(self, order: Order) -> list[float]:
        """Return the money that is held for each running job of the order's episode."""
        if not order.experiment_of:
            return []
        return [other.usd_held for other in self._in_state("running") if other.experiment_of == order.experiment_of]

    # An order's files.

    def folder(self, key: str) -> JobFolder:
        return JobFolder(self._jobs_folder / key)

    def bundle(self, key: str) -> Bundle:
        """Return a job's bundle. Raises FileNotFoundError if the job was cancelled or its data is lost.

        A waiting job whose data is lost is ended, because no pod could run it.
        """
        try:
            return self._home.load_bundle(self.folder(key).bundle.read_bytes())
        except TrainwrightError as error:
            self.fail(key, str(error))
            raise FileNotFoundError(str(error)) from error

    def checkpoint(self, order: Order) -> Path | None:
        """Return where the home keeps a job's checkpoint, which may not exist yet, or None if it keeps none."""
        if order.checkpoint_folder is None:
            return None
        return self._home.path / order.checkpoint_folder / self.folder(order.key).checkpoint.name

    def saved_training(self, key: str) -> JobFolder:
        """Return the folder for the outputs as they were when training had finished. It is complete if it exists."""
        return JobFolder(self.folder(key).path / "saved_training")

    def has_saved_training(self, key: str) -> bool:
        return self.saved_training(key).path.exists()

    def collect(self, order: Order, target: Path) -> Result:
        """Put the outputs of an order that has ended into `target`, and return its result."""
        if order.evaluation_interrupted:
            saved = self.saved_training(order.key)
            saved.collect(target)
            return Result(fault=order.fault, trained=read_trained(saved))
        result = self.folder(order.key).collect(target)
        return Result(fault=order.fault) if order.fault else result

    def _relative_to_home(self, path: Path) -> str:
        path = path.absolute()
        return str(path.relative_to(self._home.path) if path.is_relative_to(self._home.path) else path)

    def _keep_cancelled_training(self, key: str) -> None:
        self._cancelled_folder.mkdir(exist_ok=True)
        for kept in self._cancelled_folder.iterdir():
            if kept.name == key or time.time() - kept.stat().st_mtime > _KEEP_CANCELLED_SECONDS:
                shutil.rmtree(kept, ignore_errors=True)
        self.saved_training(key).path.rename(self._cancelled_folder / key)


def read_trained(folder: JobFolder) -> Trained:
    """Read the record that the runner adds to its outputs once the weights are saved."""
    return Trained.model_validate_json((folder.outputs / folder.trained.name).read_bytes())


def _interrupted_evaluation(reason: str) -> dict[str, Any]:
    """Return the changes that end an order whose training has finished, but whose evaluation has not."""
    fault = Fault(kind="infrastructure", message=f"training finished, but the evaluation stopped because {reason}")
    return {"state": "ended", "fault": fault, "evaluation_interrupted": True}
