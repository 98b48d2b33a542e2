"""The stored episodes."""

import json
import secrets
import sqlite3
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from trainwright.disk import write_atomically
from trainwright.errors import TrainwrightError
from trainwright.jobs.recipe import Recipe
from trainwright.records.choices import choice_columns
from trainwright.records.episode import Episode
from trainwright.store.database import Database
from trainwright.store.files import LargeFiles

_RECIPE = "recipe.json"
INDEXED = ("id", "run", "step", "family", "status", "base_model", "reward", "post", "uplift")
"""The columns by which lists of episodes can be sorted."""


def new_id(prefix: str) -> str:
    """Return a new id for an episode or a run. It contains the time, and a random part."""
    return f"{prefix}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


class Episodes:
    """Each episode has a record in the database, and a folder with a readable copy and its files."""

    def __init__(self, database: Database, folder: Path, files: LargeFiles) -> None:
        self._db = database
        self._files = files
        self.folder = folder

    def save(self, record: Episode) -> None:
        summary = record.summary()
        manifest = {"format": self._db.version, **summary, "record": record.model_dump(mode="json")}
        del manifest["path"], manifest["weights"]  # Both can change without the record.
        write_atomically(self.folder / record.id / "manifest.json", to_json(manifest, indent=1).decode())
        row = _table_row(record, summary)
        with self._db.transaction():
            self._db.execute(
                "INSERT INTO episodes VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                *(record.id, record.run, record.model_dump_json()),
            )
            # Records are large, so lists and charts read these rows. A row shares its record's rowid, for the order.
            self._db.execute(
                "INSERT OR REPLACE INTO episode_rows (rowid, terms, row, id, run, step, family, status, base_model,"
                " reward, post, uplift) VALUES ((SELECT rowid FROM episodes WHERE id = ?),"
                " ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                *(record.id, json.dumps(record.terms or {}), json.dumps(row)),
                *(row[name] for name in INDEXED),
            )

    def name(self, record: Episode, key: str) -> None:
        """Make `named(key)` return this episode."""
        self._db.execute("INSERT OR REPLACE INTO episode_keys VALUES (?, ?)", key, record.id)

    def named(self, key: str) -> Episode | None:
        """Return the latest episode that was run with this key."""
        return self.get(self._db.value("SELECT episode FROM episode_keys WHERE key = ?", key))

    def has_key(self, id: str) -> bool:
        """Return whether an episode was run with a key, so that asking for that key again resumes it."""
        return bool(self._db.value("SELECT 1 FROM episode_keys WHERE episode = ?", id))

    def get(self, id: str) -> Episode | None:
        """Return the episode with exactly this id."""
        rows = self._db.rows("SELECT id, record FROM episodes WHERE id = ?", id)
        return self._read(rows[0]) if rows else None

    def find(self, part: str) -> Episode:
        """Return the only episode whose id contains `part`, or the newest for "latest". Raises TrainwrightError."""
        if exact := self.get(part):  # An exact id can use the index.
            return exact
        found = self.matching("", limit=1) if part == "latest" else self.matching(part, limit=2)
        if len(found) != 1:
            matches = "several episodes match" if found else "no episode matches"
            raise TrainwrightError(f"{matches} {part[:80]!r}; see `trainwright runs`")
        return found[0]

    def matching(self, part: str = "", limit: int = -1) -> list[Episode]:
        """Return the newest `limit` episodes whose id contains `part`, oldest first."""
        query = "SELECT id, record FROM episodes WHERE instr(id, ?) ORDER BY rowid DESC LIMIT ?"
        return [self._read(row) for row in reversed(self._db.rows(query, part, limit))]

    def save_recipe(self, record: Episode, recipe: Recipe) -> None:
        write_atomically(self.folder / record.id / _RECIPE, self._files.dump(recipe, indent=1))

    def recipe(self, record: Episode) -> Recipe:
        """Return the recipe of an episode's job. Raises TrainwrightError if it has no job, or its data is lost."""
        if not record.passed:
            raise TrainwrightError(f"{record.id} has no job: it ended as {record.status} before one was queued")
        return self._files.load(Recipe, (self.folder / record.id / _RECIPE).read_bytes())

    def _read(self, row: sqlite3.Row) -> Episode:
        return Episode(**json.loads(row["record"]), path=str(self.folder / row["id"]))


def _table_row(record: Episode, summary: dict[str, Any]) -> dict[str, Any]:
    """Return an episode as one flat row, as `Archive.episodes` gives it."""
    nested = ("path", "weights", "terms", "uplift_ci", "sandbox", "problems", "experiments")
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
        **choice_columns(record),
        **{f"reward/{name}": value for name, value in (record.terms or {}).items()},
    }
