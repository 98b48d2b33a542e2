"""The stored training runs of the outer loop, and their steps."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from trainwright.errors import TrainwrightError
from trainwright.records.step import Step
from trainwright.store.database import Database
from trainwright.store.locks import is_locked

_LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 0.5
"""A reader that asks `is_training` holds the lock for a moment, which must not keep a run from starting."""


class Runs:
    def __init__(self, database: Database, folder: Path) -> None:
        self._db = database
        self.folder = folder

    def save(self, run: str, settings: dict[str, Any], tasks_hash: str, start: str | None) -> None:
        """Store a new run, or update the settings of a resumed one.

        `tasks_hash` covers the run's tasks and baselines, and `start` names the checkpoint of a warm start.
        """
        sql = "INSERT INTO runs VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET settings = excluded.settings"
        self._db.execute(sql, run, json.dumps(settings), tasks_hash, start)

    @contextlib.contextmanager
    def lock(self, run: str) -> Iterator[None]:
        """Keep other processes from training a run. Raises TrainwrightError if one of them already does."""
        (self.folder / run).mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.folder / run / _LOCK_FILE).acquire(timeout=_LOCK_WAIT_SECONDS)
        except filelock.Timeout:
            raise TrainwrightError(f"{run} is being trained by another process") from None
        with held:
            yield

    def is_training(self, run: str) -> bool:
        """Return whether a process is training a run. The kernel frees the lock however that process ends."""
        return is_locked(self.folder / run / _LOCK_FILE)

    def start(self, run: str) -> str | None:
        """Return the name of the checkpoint that a run was warm-started from."""
        name: str | None = self._db.value("SELECT start FROM runs WHERE id = ?", run)
        return name

    def tasks_hash(self, run: str) -> str:
        return str(self._db.value("SELECT ground FROM runs WHERE id = ?", run))

    def matching(self, part: str = "") -> list[str]:
        """Return the ids that contain `part`, oldest first."""
        return [row[0] for row in self._db.rows("SELECT id FROM runs WHERE instr(id, ?) ORDER BY rowid", part)]

    def find(self, part: str) -> str:
        """Return the only id that contains `part`, or the newest id for "latest". Raises TrainwrightError."""
        found = self.matching()[-1:] if part == "latest" else self.matching(part)
        if part == "latest" and not found:
            raise TrainwrightError("this home has no training run yet: `trainwright train` makes one")
        if len(found) != 1:
            raise TrainwrightError(f"{len(found)} runs match {part!r}; `trainwright runs` lists them")
        return found[0]

    def settings(self, run: str) -> dict[str, Any]:
        """Return a run's settings as they were stored. They are not validated, so they need no plugin."""
        return dict(json.loads(self._db.value("SELECT settings FROM runs WHERE id = ?", run)))

    def add_step(self, run: str, step: Step) -> None:
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?)", run, step.step, step.model_dump_json())

    def replace_step(self, run: str, step: Step) -> None:
        sql = "UPDATE steps SET record = ? WHERE run = ? AND step = ?"
        self._db.execute(sql, step.model_dump_json(), run, step.step)

    def count_steps(self, run: str) -> int:
        return int(self._db.value("SELECT COUNT(*) FROM steps WHERE run = ?", run))

    def steps(self, run: str) -> list[Step]:
        rows = self._db.rows("SELECT record FROM steps WHERE run = ? ORDER BY step", run)
        return [Step.model_validate_json(row[0]) for row in rows]

    def last_step(self, run: str) -> Step | None:
        record = self._db.value("SELECT record FROM steps WHERE run = ? ORDER BY step DESC LIMIT 1", run)
        return Step.model_validate_json(record) if record else None

    def arc(self, run: str) -> list[tuple[str, Step]]:
        """Return every step that a run's agent has taken, including those before a warm start, each with its run."""
        history = []
        if start := self.start(run):
            earlier_run, _, last_step = start.partition(":")
            history = [
                (id, step) for id, step in self.arc(earlier_run) if id != earlier_run or step.step <= int(last_step)
            ]
        return history + [(run, step) for step in self.steps(run)]

    def summary(self, run: str) -> dict[str, Any]:
        """Return the JSON object that `trainwright train --json` prints."""
        shown = {"step", "mean_reward", "episodes", "held_out_reward", "simulated", "checkpoint"}
        arc = self.arc(run)
        return {
            "id": run,
            "path": str(self.folder / run),
            "simulated": any(step.simulated for _, step in arc),
            "start": self.start(run),
            "steps": [step.model_dump() for id, step in arc if id == run],
            "arc": [
                {"arc_step": number, "run": id, **step.model_dump(include=shown)}
                for number, (id, step) in enumerate(arc, 1)
            ],
        }
