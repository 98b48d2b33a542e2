"""Episodes, baselines and runs."""

import json
import secrets
import sqlite3
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from trainwright.disk import write_atomically
from trainwright.episodes.record import Baseline, Episode
from trainwright.errors import TrainwrightError
from trainwright.jobs.bundle import Stored
from trainwright.jobs.recipe import Recipe
from trainwright.store.database import Database

_RECIPE = "recipe.json"
INDEXED = ("id", "run", "step", "family", "status", "base_model", "reward", "post", "uplift")


def new_id(prefix: str) -> str:
    return f"{prefix}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


def _flat(record: Episode, summary: dict[str, Any]) -> dict[str, Any]:
    nested = ("path", "terms", "uplift_ci", "sandbox", "problems", "experiments")
    low, high = summary["uplift_ci"] or (None, None)
    settings = ("steps", "batch_size", "learning_rate", "temperature")
    return {
        **{name: value for name, value in summary.items() if name not in nested},
        "started": record.started,
        "family": record.task.family,
        "turns": record.turns,
        "job_hash": record.job_hash,
        "uplift_low": low,
        "uplift_high": high,
        "experiments": len(record.experiments),
        **{f"job/{name}": getattr(record.settings, name, None) for name in settings},
        **{f"reward/{name}": value for name, value in (record.terms or {}).items()},
    }


class Episodes:
    def __init__(self, database: Database, folder: Path) -> None:
        self._db, self.folder = database, folder

    def save(self, record: Episode) -> None:
        summary = record.summary()
        manifest = {"format": self._db.version, **summary, "record": record.model_dump(mode="json")}
        del manifest["path"]
        write_atomically(self.folder / record.id / "manifest.json", to_json(manifest, indent=1).decode())
        row = _flat(record, summary)
        with self._db.transaction():
            self._db.execute(
                "INSERT INTO episodes VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                *(record.id, record.run, record.model_dump_json()),
            )
            # Records are large, so lists and charts read these instead. They keep their record's place in the order.
            self._db.execute(
                "INSERT OR REPLACE INTO episode_rows (rowid, terms, row, id, run, step, family, status, base_model,"
                f" reward, post, uplift) VALUES ((SELECT rowid FROM episodes WHERE id = ?){', ?' * 11})",
                *(record.id, json.dumps(record.terms or {}), json.dumps(row)),
                *(row[name] for name in INDEXED),
            )

    def name(self, record: Episode, key: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO episode_keys VALUES (?, ?)", key, record.id)

    def named(self, key: str) -> Episode | None:
        return self.get(self._db.value("SELECT episode FROM episode_keys WHERE key = ?", key))

    def get(self, id: str) -> Episode | None:
        return next(map(self._read, self._db.rows("SELECT id, record FROM episodes WHERE id = ?", id)), None)

    def find(self, part: str) -> Episode:
        """The one episode whose id contains `part`, or the newest for "latest"."""
        if exact := self.get(part):  # This uses the index.
            return exact
        if len(found := self.matching("", 1) if part == "latest" else self.matching(part, 2)) != 1:
            matches = "several episodes match" if found else "no episode matches"
            raise TrainwrightError(f"{matches} {part[:80]!r}; see `trainwright runs`")
        return found[0]

    def keep_recipe(self, record: Episode, recipe: Recipe) -> None:
        write_atomically(self.folder / record.id / _RECIPE, recipe.model_dump_json(indent=1))

    def recipe(self, record: Episode) -> Recipe:
        path = self.folder / record.id / _RECIPE
        if not record.passed:
            raise TrainwrightError(f"{record.id} has no job: it ended as {record.status} before one was queued")
        return Recipe.model_validate_json(path.read_bytes())

    def matching(self, part: str = "", limit: int = -1) -> list[Episode]:
        """The newest episodes whose id contains `part`, oldest first."""
        rows = self._db.rows(
            "SELECT id, record FROM episodes WHERE instr(id, ?) ORDER BY rowid DESC LIMIT ?", part, limit
        )
        return [self._read(row) for row in reversed(rows)]

    def _read(self, row: sqlite3.Row) -> Episode:
        return Episode(**json.loads(row["record"]), path=str(self.folder / row["id"]))


class Baselines:
    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, key: str) -> Baseline | None:
        record = self._db.value("SELECT record FROM baselines WHERE key = ?", key)
        return Baseline.model_validate_json(record) if record else None

    def freeze(self, baseline: Baseline) -> None:
        self._db.execute("INSERT OR IGNORE INTO baselines VALUES (?, ?)", baseline.key, baseline.model_dump_json())


class Group(Stored):
    """Episodes whose rewards are compared with each other."""

    episode_ids: tuple[str, ...]
    number: int | None = None
    """As given to `Run.group`."""
    staleness: int = 0
    """The updates between the weights that played it and the weights that it was to train."""
    cut: int = 0
    """How many more episodes it had, which were cancelled for being late."""
    trained: bool = True


class Step(Stored):
    """One update of the outer loop."""

    step: int
    mean_reward: float | None
    """Over the episodes that have a reward."""
    episodes: int
    episode_ids: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    simulated: bool = False
    held_out_reward: float | None = None
    held_out_ids: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    checkpoint: str | None = None
    """Relative to the run's folder."""


class Runs:
    def __init__(self, database: Database, folder: Path) -> None:
        self._db, self.folder = database, folder

    def save(self, run: str, settings: dict[str, Any], ground: str, start: str | None) -> None:
        """`ground` is a digest of the run's tasks and baselines, and `start` the checkpoint of a warm start."""
        sql = "INSERT INTO runs VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET settings = excluded.settings"
        self._db.execute(sql, run, json.dumps(settings), ground, start)

    def start(self, run: str) -> str | None:
        name: str | None = self._db.value("SELECT start FROM runs WHERE id = ?", run)
        return name

    def ground(self, run: str) -> str:
        return str(self._db.value("SELECT ground FROM runs WHERE id = ?", run))

    def matching(self, part: str = "") -> list[str]:
        """The ids that contain `part`, oldest first."""
        return [row[0] for row in self._db.rows("SELECT id FROM runs WHERE instr(id, ?) ORDER BY rowid", part)]

    def settings(self, run: str) -> dict[str, Any]:
        return dict(json.loads(self._db.value("SELECT settings FROM runs WHERE id = ?", run)))

    def add_step(self, run: str, step: Step) -> None:
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?)", run, step.step, step.model_dump_json())

    def replace_step(self, run: str, step: Step) -> None:
        self._db.execute(
            "UPDATE steps SET record = ? WHERE run = ? AND step = ?", step.model_dump_json(), run, step.step
        )

    def count_steps(self, run: str) -> int:
        return int(self._db.value("SELECT COUNT(*) FROM steps WHERE run = ?", run))

    def steps(self, run: str) -> list[Step]:
        rows = self._db.rows("SELECT record FROM steps WHERE run = ? ORDER BY step", run)
        return [Step.model_validate_json(row[0]) for row in rows]

    def arc(self, run: str) -> list[tuple[str, Step]]:
        """Every step that the run's agent has taken, those before a warm start included, each with its run."""
        earlier, _, last = (self.start(run) or "").partition(":")
        before = (
            [(id, step) for id, step in self.arc(earlier) if id != earlier or step.step <= int(last)] if earlier else []
        )
        return [*before, *((run, step) for step in self.steps(run))]

    def summary(self, run: str) -> dict[str, Any]:
        """What `train --json` prints."""
        shown = {"step", "mean_reward", "episodes", "held_out_reward", "simulated", "checkpoint"}
        whole = self.arc(run)
        return {
            "id": run,
            "path": str(self.folder / run),
            "simulated": any(step.simulated for _, step in whole),
            "start": self.start(run),
            "steps": [step.model_dump() for id, step in whole if id == run],
            "arc": [
                {"arc_step": n, "run": id, **step.model_dump(include=shown)} for n, (id, step) in enumerate(whole, 1)
            ],
        }
