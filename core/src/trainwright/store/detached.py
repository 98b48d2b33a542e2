"""The episodes that a worker must finish if their own process ends after the job was submitted.

Each has a file with its settings, and a lock that its process holds. The system frees the lock however a process ends.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock

from trainwright.config.schema import Settings
from trainwright.disk import write_atomically
from trainwright.records.episode import Episode
from trainwright.store.episodes import Episodes
from trainwright.stored import Stored

_TABLES_OF_THE_EPISODE = {"episode", "reward", "inner", "evaluator", "eval", "budget"}


class Handover(Stored):
    """The settings that decide an episode's score, which a worker must use in place of its own."""

    provider: str
    tables: dict[str, Any]
    unsafe_no_sandbox: bool

    @classmethod
    def of(cls, settings: Settings, *, unsafe_no_sandbox: bool) -> Self:
        tables = settings.model_dump(mode="json", include=_TABLES_OF_THE_EPISODE)
        return cls(provider=settings.provider.type, tables=tables, unsafe_no_sandbox=unsafe_no_sandbox)

    def settings_for(self, worker: Settings) -> Settings:
        """Return the episode's settings, with the worker's home and its config of the provider."""
        return Settings.model_validate({**self.tables, "home": worker.home, "provider": worker.provider})


class DetachedEpisodes:
    def __init__(self, folder: Path, episodes: Episodes) -> None:
        self._folder = folder
        self._episodes = episodes

    def handovers(self) -> Iterator[tuple[str, Handover]]:
        """Yield the id and the settings of each episode, whether or not its process still lives."""
        for path in sorted(self._folder.glob("*.json")):
            with contextlib.suppress(FileNotFoundError):
                yield path.stem, Handover.model_validate_json(path.read_bytes())

    @contextlib.contextmanager
    def add(self, id: str, handover: Handover) -> Iterator[None]:
        """Add a new episode, which belongs to this process until the block ends."""
        self._folder.mkdir(exist_ok=True)
        with self.claim(id):
            write_atomically(self._folder / f"{id}.json", handover.model_dump_json())
            yield

    @contextlib.contextmanager
    def claim(self, id: str) -> Iterator[Episode | None]:
        """Yield an episode if it waits for its score, and otherwise None. Raises TimeoutError if it has an owner.

        The episode is forgotten when the block ends, unless it still waits for its score.
        """
        lock = self._folder / f"{id}.lock"
        with filelock.FileLock(lock, blocking=False):
            try:
                yield self._awaiting_score(id)
            finally:
                if not self._awaiting_score(id):
                    (self._folder / f"{id}.json").unlink(missing_ok=True)
                    lock.unlink(missing_ok=True)

    def _awaiting_score(self, id: str) -> Episode | None:
        record = self._episodes.get(id)
        return record if record and record.passed and record.status == "unfinished" else None
