"""A cloud in a SQLite file of its own, so that it outlives a controller and can say what it would have billed."""

import json
import math
import random
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainwright import Bundle, JobFolder, Progress, Result, Trained, derive_seed, fleet
from trainwright_mock.clock import SimulatedClock
from trainwright_mock.config import MockConfig
from trainwright_mock.learning import job_name, scores

_STOCK_SECONDS = 900
_TABLES = """
CREATE TABLE IF NOT EXISTS pods (
    id INTEGER PRIMARY KEY, name, gpu, usd_per_hour, created, ready, bad, dies, forgotten, job, began, ends, result
);
CREATE TABLE IF NOT EXISTS jobs (key, pod, began, ends, training);
CREATE INDEX IF NOT EXISTS by_end ON pods (MIN(dies, forgotten));
"""


class MockCloud(fleet.PodBackend):
    """A pod ends when it `dies`, by deletion or by chance, or when its watchdog takes it as `forgotten`."""

    clock: SimulatedClock

    def __init__(self, config: MockConfig, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.config, self.db = config, sqlite3.connect(folder / "cloud.db", timeout=60, isolation_level=None)
        self.db.row_factory = sqlite3.Row
        self.db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; {_TABLES}")
        self.clock = SimulatedClock(self.db, config.speed)
        self._luck = random.Random(derive_seed(config.seed, self._made()))

    async def close(self) -> None:
        await self.clock.rest()

    async def offers(self, rungs: Sequence[fleet.Rung]) -> Sequence[fleet.Offer]:
        self._admit()
        return [
            fleet.Offer(gpu=gpu, cloud=cloud, usd_per_gpu_hour=card.usd_per_hour, memory_gb=card.memory_gb)
            for gpu, card in self.config.gpus.items()
            for cloud in ("secure", "community")
        ]

    async def create(self, name: str, rung: fleet.Rung) -> fleet.Pod:
        self._admit()
        config, card, now = self.config, self.config.gpus[rung.gpu], self.clock.now()
        if random.Random(derive_seed(config.seed, rung.gpu, int(now / _STOCK_SECONDS))).random() >= card.in_stock:
            raise fleet.NoStock("there are no longer any instances available")
        unclear = self._luck.random() < config.faults.unclear_create
        if unclear and self._luck.random() < 0.25:
            raise TimeoutError("the request timed out")
        fate, losses = random.Random(derive_seed(config.seed, "pod", self._made())), config.faults.losses_per_pod_hour
        ready = math.inf if fate.random() < config.faults.stalled_pull else now + 60 * config.pod_boot_minutes
        bad, dies = (
            fate.random() < config.faults.bad_host,
            now + (3600 * fate.expovariate(losses) if losses else math.inf),
        )
        made = self.db.execute(
            "INSERT INTO pods (name, gpu, usd_per_hour, created, ready, bad, dies, forgotten)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (name, rung.gpu, rung.count * card.usd_per_hour, now, ready, bad, dies, ready + 60 * config.hold_minutes),
        )
        if unclear:
            raise TimeoutError("the request timed out")
        return fleet.Pod(id=str(made.lastrowid), name=name)

    async def list(self) -> Sequence[fleet.Pod]:
        self._admit()
        now = self.clock.now()
        pods = [
            fleet.Pod(
                id=str(row["id"]),
                name=row["name"],
                usd_per_hour=row["usd_per_hour"],
                address=("simulated", 22) if row["ready"] <= now else None,
            )
            for row in self.db.execute("SELECT * FROM pods WHERE MIN(dies, forgotten) > ?", (now,))
        ]
        self.clock.quiet = not pods
        return pods

    async def delete(self, id: str) -> None:
        self._admit()
        if self._luck.random() >= self.config.faults.ignored_delete:
            self.db.execute("UPDATE pods SET dies = MIN(dies, ?) WHERE id = ?", (self.clock.now(), int(id)))

    async def connect(self, pod: fleet.Pod) -> fleet.Machine:
        return _MockMachine(self, int(pod.id))

    def statement(self) -> dict[str, float]:
        """The cloud's own account, to hold a ledger to."""
        row = self.db.execute(
            "SELECT COUNT(*) AS pods, TOTAL(MIN(dies, forgotten) > :now) AS running,"
            " TOTAL(MIN(dies, forgotten, :now) - created) AS billed_seconds,"
            " TOTAL((MIN(dies, forgotten, :now) - created) * usd_per_hour / 3600) AS usd,"
            " (SELECT COUNT(*) FROM jobs) AS jobs, (SELECT TOTAL(training) FROM jobs) AS job_seconds FROM pods",
            {"now": self.clock.now()},
        ).fetchone()
        return dict(row)

    def _made(self) -> int:
        return int(self.db.execute("SELECT COALESCE(MAX(id), 0) FROM pods").fetchone()[0])

    def _admit(self) -> None:
        self.clock.quiet = False
        if self._luck.random() < self.config.faults.throttled:
            raise fleet.Throttled(self._luck.randint(1, 20))


class _MockMachine(fleet.Machine):
    def __init__(self, cloud: MockCloud, pod: int) -> None:
        self._cloud, self._db, self._pod = cloud, cloud.db, pod

    async def prepare(self, bundle: Bundle) -> bool:
        if self._reach()["bad"]:
            raise fleet.BadHost("the preflight failed: a CUDA operation failed")
        return True

    async def start(self, key: str, bundle: Bundle, seconds: float) -> None:
        config, now = self._cloud.config, self._cloud.clock.now()
        if (pod := self._reach())["job"] == key:
            return
        training, trained = 0.0, None
        if bundle.job and bundle.trains:
            rng = random.Random(derive_seed(config.seed, bundle.task.name, job_name(bundle), bundle.seed))
            minutes = rng.uniform(*config.job_minutes) * (rng.uniform(2, 4) if rng.random() < config.stragglers else 1)
            training = min(60 * minutes / config.gpus[pod["gpu"]].pace, bundle.task.limits.train_seconds)
            tokens = bundle.job.settings.steps * bundle.job.settings.batch_size * bundle.task.limits.context_tokens // 4
            trained = Trained(seconds=training, tokens=tokens)
        needed = training + 60 * config.job_overhead_minutes
        result = Result(scores=scores(bundle), trained=trained, hardware="simulated", simulated=True)
        times, kept = (now, now + min(needed, seconds)), result.model_dump_json() if needed <= seconds else None
        self._db.execute(
            "UPDATE pods SET job = ?, began = ?, ends = ?, result = ? WHERE id = ?", (key, *times, kept, self._pod)
        )
        self._db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", (key, self._pod, *times, training))
        self._reach()

    async def poll(self, key: str) -> Progress | None:
        if (pod := self._reach())["job"] != key:
            raise fleet.BadHost("it no longer has the job")
        left = pod["ends"] - self._cloud.clock.now()
        return Progress(stage="simulating", seconds_left=left) if left > 0 else None

    async def fetch(self, key: str, folder: JobFolder) -> None:
        pod = self._reach()
        folder.outputs.mkdir(parents=True, exist_ok=True)
        folder.log.write_text(f"simulated on {json.dumps(pod['gpu'])}: nothing was trained\n")
        if pod["result"]:
            folder.result.write_text(pod["result"])

    async def stop(self) -> None:
        self._reach()
        sql = "UPDATE pods SET ends = :now, result = NULL WHERE id = :id AND ends > :now"
        self._db.execute(sql, {"now": self._cloud.clock.now(), "id": self._pod})

    def _reach(self) -> Any:
        """The pod's row, with its watchdog put off."""
        rows = self._db.execute(
            "UPDATE pods SET forgotten = MAX(:now, COALESCE(ends, 0)) + :hold"
            " WHERE id = :id AND MIN(dies, forgotten) > :now RETURNING *",
            {"now": self._cloud.clock.now(), "hold": 60 * self._cloud.config.hold_minutes, "id": self._pod},
        ).fetchall()
        if not rows:
            raise ConnectionError("the connection timed out")
        return rows[0]
