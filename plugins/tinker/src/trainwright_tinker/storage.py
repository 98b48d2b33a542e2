"""The checkpoints that a run keeps on Tinker: what they cost, and how they are deleted."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tinker

from trainwright import Home, Payer
from trainwright_tinker.calls import call_tinker
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.pointers import DELETED_FILE, POINTER_FILE, remote_paths

_SECONDS_A_MONTH = 720 * 3600
"""Tinker's bills count a month as 720 hours."""


@dataclass(frozen=True)
class StoredWeights:
    """One entry of Tinker's list of checkpoints."""

    path: str
    saved_at: float
    gigabytes: float | None
    step: int | None
    """The step whose checkpoint points to these weights. None means that nothing in the home needs them."""


class RunStorage:
    """What Tinker stores for one run. The methods raise InfrastructureFault if Tinker fails."""

    def __init__(self, home: Home, run: str, folder: Path, config: TinkerConfig) -> None:
        self._home = home
        self._run = run
        self._config = config
        pointers = folder.glob(f"checkpoints/step-*/{POINTER_FILE}")
        self._folders = {int(path.parent.name[5:]): path.parent for path in pointers if path.parent.suffix != ".draft"}

    @functools.cached_property
    def _client(self) -> tinker.RestClient:
        return tinker.RestClient(base_url=self._config.base_url)

    async def list(self) -> Sequence[StoredWeights]:
        """Return the run's weights on Tinker, including any that an interrupted step or an export has left."""
        steps = {path: step for step, folder in self._folders.items() for path in remote_paths(folder).values()}
        stored = []
        # Each time that a run is resumed, Tinker begins another of its own training runs.
        for training_run in sorted({path.removeprefix("tinker://").partition("/")[0] for path in steps}):
            request = functools.partial(lambda id: self._client.list_checkpoints(id), training_run)
            for entry in (await call_tinker(self._config, "list its checkpoints", request)).checkpoints:
                gigabytes = None if entry.size_bytes is None else entry.size_bytes / 1e9
                stored.append(
                    StoredWeights(entry.tinker_path, entry.time.timestamp(), gigabytes, _step_of(entry, steps))
                )
        return stored

    def book(self, stored: Sequence[StoredWeights]) -> None:
        """Add to the ledger what these weights have cost since they were saved or last booked."""
        price, now, fact = self._config.storage_price, time.time(), f"tinker storage booked:{self._run}"
        if not price or not stored:
            return
        with self._home.database.transaction():
            booked_until = float(self._home.fact(fact) or 0)
            months = [max(0, now - max(booked_until, each.saved_at)) / _SECONDS_A_MONTH for each in stored]
            known = sum(price * span * (each.gigabytes or 0) for span, each in zip(months, stored, strict=True))
            self._home.ledger.add("storage", known, Payer(run=self._run))
            if any(each.gigabytes is None for each in stored):
                self._home.ledger.add("storage", None, Payer(run=self._run))
            self._home.note(fact, str(now))

    def all_but_latest(self, stored: Sequence[StoredWeights], count: int) -> Sequence[StoredWeights]:
        """Return the weights that the run's latest `count` checkpoints do not need."""
        kept = sorted(self._folders, reverse=True)[:count]
        return [each for each in stored if each.step not in kept]

    async def delete(self, weights: StoredWeights) -> None:
        if weights.step is not None:  # The mark comes first, so that the home never offers weights that are gone.
            (self._folders[weights.step] / DELETED_FILE).touch()
        await call_tinker(
            self._config,
            f"delete {weights.path}",
            lambda: self._client.delete_checkpoint_from_tinker_path(weights.path),
        )


def _step_of(entry: tinker.types.Checkpoint, steps: dict[str, int]) -> int | None:
    """Match by the training run and the name, because servers differ in how they write the middle of a path."""

    def ends(path: str) -> tuple[str, str]:
        parts = path.removeprefix("tinker://").split("/")
        return parts[0], parts[-1]

    return next((step for path, step in steps.items() if ends(path) == ends(entry.tinker_path)), None)
