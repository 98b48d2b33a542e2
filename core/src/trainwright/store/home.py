"""One home folder."""

import secrets
from pathlib import Path

from trainwright.store.database import Database
from trainwright.store.ledger import Ledger
from trainwright.store.queue import Queue
from trainwright.store.records import Baselines, Episodes, Runs
from trainwright.store.timings import Timings

DATABASE = "trainwright.db"


class Home:
    def __init__(self, path: Path | str, *, read_only: bool = False) -> None:
        self.path = Path(path).expanduser().resolve()
        self.database = Database(self.path / DATABASE, read_only=read_only)
        self.ledger = Ledger(self.database)
        self.queue = Queue(self.database, self.ledger)
        self.timings = Timings(self.database)
        self.baselines = Baselines(self.database)
        self.episodes = Episodes(self.database, self.path / "episodes")
        self.runs = Runs(self.database, self.path / "training")

    @property
    def format(self) -> int:
        return self.database.version

    def job_folder(self, key: str) -> Path:
        return self.path / "jobs" / key

    def fact(self, name: str) -> str | None:
        value: str | None = self.database.value("SELECT value FROM facts WHERE name = ?", name)
        return value

    def settle(self, name: str, value: str) -> str:
        """Fix a value for the life of the home. The first writer wins."""
        self.database.execute("INSERT OR IGNORE INTO facts VALUES (?, ?)", name, value)
        return str(self.fact(name))

    def note(self, name: str, value: str) -> None:
        """Set a value that may change."""
        self.database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, value)

    def eval_seed(self) -> str:
        return self.fact("eval_seed") or self.settle("eval_seed", secrets.token_hex(16))

    def close(self) -> None:
        self.database.close()
