"""A simulated cloud. Its state is in a SQLite file of its own, so it outlives a controller and keeps its own bill."""

import json
import math
import random
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from trainwright import Bundle, JobFolder, Progress, Result, derive_seed
from trainwright_fleet import BadHost, Machine, NoStock, Offer, Pod, PodBackend, Rung, Throttled
from trainwright_mock.clock import SimulatedClock
from trainwright_mock.config import MockConfig
from trainwright_mock.learning import scores, simulate_metrics, simulate_training

_STOCK_SECONDS = 900
"""How often it is drawn anew whether a GPU is in stock."""
_UNCLEAR_CREATES_WITHOUT_A_POD = 0.25
# A pod ends at the earlier of two times. It `dies` when it is deleted or lost, and its watchdog deletes it when it has
# been `forgotten`. `began`, `ends` and `result` belong to its latest job, and so does its row of `metrics`.
_TABLES = """
CREATE TABLE IF NOT EXISTS pods (
    id INTEGER PRIMARY KEY, name, gpu, usd_per_hour, created, ready, bad, dies, forgotten, job, began, ends, result
);
CREATE TABLE IF NOT EXISTS jobs (key, pod, began, ends, training);
CREATE TABLE IF NOT EXISTS metrics (pod PRIMARY KEY, lines);
CREATE INDEX IF NOT EXISTS by_end ON pods (MIN(dies, forgotten));
"""


class MockCloud(PodBackend):
    """A pod back end whose stock, boot times and faults are drawn from the config's seed."""

    clock: SimulatedClock

    def __init__(self, config: MockConfig, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.config = config
        self.db = sqlite3.connect(folder / "cloud.db", timeout=60, isolation_level=None)
        self.db.row_factory = sqlite3.Row
        self.db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; {_TABLES}")
        self.clock = SimulatedClock(self.db, config.speed)
        self._rng = random.Random(derive_seed(config.seed, self._pods_created()))

    async def close(self) -> None:
        await self.clock.stop_if_unused()

    async def offers(self, rungs: Sequence[Rung]) -> Sequence[Offer]:
        self._begin_api_call()
        return [
            Offer(gpu=name, cloud=cloud, usd_per_gpu_hour=gpu.usd_per_hour, memory_gb=gpu.memory_gb)
            for name, gpu in self.config.gpus.items()
            for cloud in ("secure", "community")
        ]

    async def has_stock(self, rung: Rung) -> bool:
        rng = random.Random(derive_seed(self.config.seed, rung.gpu, int(self.clock.now() / _STOCK_SECONDS)))
        return rng.random() < self.config.gpus[rung.gpu].in_stock

    async def create(self, name: str, rung: Rung) -> Pod:
        self._begin_api_call()
        now = self.clock.now()
        if not await self.has_stock(rung):
            raise NoStock("there are no longer any instances available")
        times_out = self._rng.random() < self.config.faults.unclear_create
        if times_out and self._rng.random() < _UNCLEAR_CREATES_WITHOUT_A_POD:
            raise TimeoutError("the request timed out")
        pod_id = self._insert_pod(name, rung, now)
        if times_out:
            raise TimeoutError("the request timed out")
        return Pod(id=pod_id, name=name)

    async def list(self) -> Sequence[Pod]:
        self._begin_api_call()
        now = self.clock.now()
        pods = [
            Pod(
                id=str(row["id"]),
                name=row["name"],
                usd_per_hour=row["usd_per_hour"],
                address=("simulated", 22) if row["ready"] <= now else None,
            )
            for row in self.db.execute("SELECT * FROM pods WHERE MIN(dies, forgotten) > ?", (now,))
        ]
        self.clock.idle = not pods
        return pods

    async def delete(self, id: str) -> None:
        self._begin_api_call()
        if self._rng.random() >= self.config.faults.ignored_delete:
            self.db.execute("UPDATE pods SET dies = MIN(dies, ?) WHERE id = ?", (self.clock.now(), int(id)))

    async def connect(self, pod: Pod) -> Machine:
        return MockMachine(self, int(pod.id))

    def statement(self) -> dict[str, float]:
        """Return the cloud's own bill and counts, against which a ledger can be checked."""
        row = self.db.execute(
            "SELECT COUNT(*) AS pods, TOTAL(MIN(dies, forgotten) > :now) AS running,"
            " TOTAL(MIN(dies, forgotten, :now) - created) AS billed_seconds,"
            " TOTAL((MIN(dies, forgotten, :now) - created) * usd_per_hour / 3600) AS usd,"
            " (SELECT COUNT(*) FROM jobs) AS jobs, (SELECT TOTAL(training) FROM jobs) AS job_seconds FROM pods",
            {"now": self.clock.now()},
        ).fetchone()
        return dict(row)

    def _insert_pod(self, name: str, rung: Rung, now: float) -> str:
        """Create a pod, draw the faults that it will have, and return its id."""
        config, faults = self.config, self.config.faults
        rng = random.Random(derive_seed(config.seed, "pod", self._pods_created()))
        is_stalled = rng.random() < faults.stalled_pull
        is_bad = rng.random() < faults.bad_host
        lifetime = 3600 * rng.expovariate(faults.losses_per_pod_hour) if faults.losses_per_pod_hour else math.inf
        ready = math.inf if is_stalled else now + 60 * config.pod_boot_minutes
        price = rung.count * config.gpus[rung.gpu].usd_per_hour
        cursor = self.db.execute(
            "INSERT INTO pods (name, gpu, usd_per_hour, created, ready, bad, dies, forgotten)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (name, rung.gpu, price, now, ready, is_bad, now + lifetime, ready + 60 * config.hold_minutes),
        )
        return str(cursor.lastrowid)

    def _pods_created(self) -> int:
        return int(self.db.execute("SELECT COALESCE(MAX(id), 0) FROM pods").fetchone()[0])

    def _begin_api_call(self) -> None:
        self.clock.idle = False
        if self._rng.random() < self.config.faults.throttled:
            raise Throttled(self._rng.randint(1, 20))


class MockMachine(Machine):
    """A connection to a simulated pod. A job's result is computed when it starts, and revealed when its time is up."""

    def __init__(self, cloud: MockCloud, pod_id: int) -> None:
        self.cloud = cloud
        self.pod_id = pod_id

    async def prepare(self, bundle: Bundle) -> bool:
        if self._contact_pod()["bad"]:
            raise BadHost("the preflight failed: a CUDA operation failed")
        return True

    async def start(self, key: str, bundle: Bundle, seconds: float) -> None:
        config, db, now = self.cloud.config, self.cloud.db, self.cloud.clock.now()
        pod = self._contact_pod()
        if pod["job"] == key:
            return
        pace = config.gpus[pod["gpu"]].pace
        trained = simulate_training(bundle, config, pace) if bundle.trains else None
        metrics = simulate_metrics(bundle, config, pace) if bundle.trains else []
        lines = "".join(f"{json.dumps(line)}\n" for line in metrics)
        db.execute("INSERT OR REPLACE INTO metrics VALUES (?, ?)", (self.pod_id, lines))
        train_seconds = trained.seconds if trained else 0.0
        seconds_needed = train_seconds + 60 * config.job_overhead_minutes
        ends = now + min(seconds_needed, seconds)
        result = Result(scores=scores(bundle), trained=trained, hardware="simulated", simulated=True)
        stored_result = result.model_dump_json() if seconds_needed <= seconds else None
        sql = "UPDATE pods SET job = ?, began = ?, ends = ?, result = ? WHERE id = ?"
        db.execute(sql, (key, now, ends, stored_result, self.pod_id))
        db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", (key, self.pod_id, now, ends, train_seconds))
        self._contact_pod()  # The watchdog must count from the end of the new job.

    async def poll(self, key: str) -> Progress | None:
        pod = self._contact_pod()
        if pod["job"] != key:
            raise BadHost("the machine no longer has the job")
        seconds_left = pod["ends"] - self.cloud.clock.now()
        return Progress(stage="simulating", seconds_left=seconds_left) if seconds_left > 0 else None

    async def fetch(self, key: str, folder: JobFolder) -> None:
        pod = self._contact_pod()
        folder.outputs.mkdir(parents=True, exist_ok=True)
        folder.log.write_text(f"simulated on {json.dumps(pod['gpu'])}: nothing was trained\n")
        if pod["result"]:
            folder.result.write_text(pod["result"])
            metrics = self.cloud.db.execute("SELECT lines FROM metrics WHERE pod = ?", (self.pod_id,)).fetchone()
            if metrics and metrics["lines"]:
                folder.metrics.write_text(metrics["lines"])

    async def stop(self) -> None:
        self._contact_pod()
        sql = "UPDATE pods SET ends = :now, result = NULL WHERE id = :id AND ends > :now"
        self.cloud.db.execute(sql, {"now": self.cloud.clock.now(), "id": self.pod_id})

    def _contact_pod(self) -> sqlite3.Row:
        """Reset the pod's watchdog and return the pod's row. Raises ConnectionError if the pod is gone."""
        rows: list[sqlite3.Row] = self.cloud.db.execute(
            "UPDATE pods SET forgotten = MAX(:now, COALESCE(ends, 0)) + :hold"
            " WHERE id = :id AND MIN(dies, forgotten) > :now RETURNING *",
            {"now": self.cloud.clock.now(), "hold": 60 * self.cloud.config.hold_minutes, "id": self.pod_id},
        ).fetchall()
        if not rows:
            raise ConnectionError("the connection timed out")
        return rows[0]
