"""The stored baselines. A baseline never changes once it is frozen, so that every uplift has the same reference."""

from trainwright.records.episode import Baseline
from trainwright.store.database import Database


class Baselines:
    def __init__(self, database: Database) -> None:
        self._db = database

    def get(self, key: str) -> Baseline | None:
        record = self._db.value("SELECT record FROM baselines WHERE key = ?", key)
        return Baseline.model_validate_json(record) if record else None

    def freeze(self, baseline: Baseline) -> None:
        """Store a baseline, unless its key already has one."""
        self._db.execute("INSERT OR IGNORE INTO baselines VALUES (?, ?)", baseline.key, baseline.model_dump_json())
