"""A home: the folder that holds all episodes, runs, jobs and costs."""

import secrets
from pathlib import Path

from trainwright.errors import TrainwrightError
from trainwright.jobs.bundle import Bundle
from trainwright.store.baselines import Baselines
from trainwright.store.calls import Calls
from trainwright.store.database import Database
from trainwright.store.detached import DetachedEpisodes
from trainwright.store.episodes import Episodes
from trainwright.store.files import LargeFiles
from trainwright.store.ledger import Ledger
from trainwright.store.queue import Queue, QueuedJob
from trainwright.store.runs import Runs
from trainwright.store.timings import Timings

DATABASE = "trainwright.db"


class Home:
    """Opens a home, creating or migrating it if necessary. Use it in one thread, and close it afterwards.

    A plugin may use `database`, `ledger` and `timings`, and may keep tables of its own with `database.add_tables`.
    """

    def __init__(self, path: Path | str, *, read_only: bool = False) -> None:
        self.path = Path(path).expanduser().resolve()
        self.database = Database(self.path / DATABASE, read_only=read_only)
        self.ledger = Ledger(self.database)
        self.calls = Calls(self.database, self.ledger)
        self.timings = Timings(self.database)
        self._files = files = LargeFiles(self.path)
        self.queue = Queue(self.database, self.ledger, files)
        self.baselines = Baselines(self.database)
        self.episodes = Episodes(self.database, self.path / "episodes", files)
        self.detached = DetachedEpisodes(self.path / "detached", self.episodes)
        self.runs = Runs(self.database, self.path / "training")

    @staticmethod
    def exists(path: Path | str) -> bool:
        """Return whether a folder is a home already. Code that only reads must not create a home."""
        return Path(path, DATABASE).expanduser().is_file()

    @property
    def format(self) -> int:
        """The version of the home's format."""
        return self.database.version

    @property
    def experiments_folder(self) -> Path:
        """The folder with the outputs of each experiment that belongs to no episode."""
        return self.path / "experiments"

    def checkpoint_folder(self, key: str) -> Path:
        """Return the folder of an unfinished training's checkpoint. It is removed once the training has ended."""
        return self.path / "unfinished" / key

    def job_folder(self, key: str) -> Path:
        """Return the folder that holds the outputs of the request with this key."""
        return self.path / "jobs" / key

    def dump_bundle(self, bundle: Bundle) -> str:
        """Return a bundle as JSON that refers to this home's single copy of any large file or long list of items."""
        return self._files.dump(bundle)

    def load_bundle(self, text: str | bytes) -> Bundle:
        """Return the bundle of `dump_bundle`, or of plain JSON. Raises TrainwrightError if a stored file is lost."""
        return self._files.load(Bundle, text)

    def queued_job(self, provider_key: str) -> QueuedJob | None:
        """Return what the queue knows about the key that `Provider.start` was given, or None if it is unknown."""
        return self.queue.describe(provider_key)

    def fact(self, name: str) -> str | None:
        """Return the value that was stored under a name, if there is one."""
        value: str | None = self.database.value("SELECT value FROM facts WHERE name = ?", name)
        return value

    def settle(self, name: str, value: str) -> str:
        """Store a value unless the name already has one, and return the value that holds from now on."""
        self.database.execute("INSERT OR IGNORE INTO facts VALUES (?, ?)", name, value)
        return str(self.fact(name))

    def note(self, name: str, value: str) -> None:
        """Store a value under a name, replacing any earlier value."""
        self.database.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, value)

    def eval_seed(self) -> str:
        """Return the home's own secret, from which the splits are drawn. It is generated on first use."""
        return self.fact("eval_seed") or self.settle("eval_seed", secrets.token_hex(16))

    def close(self) -> None:
        """Close the database."""
        self.database.close()


def require_home(path: Path, wanted: str) -> None:
    """Raise TrainwrightError if `path` is not a home. `wanted` names what the caller is looking for."""
    if not Home.exists(path):
        raise TrainwrightError(f"{path} is not a home, so it has no {wanted}")
