"""Frees disk space in a home. Records, scores, logs, the ledger and the agent's checkpoints are never removed."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwright.jobs.folder import ADAPTER
from trainwright.jobs.result import Result
from trainwright.jobs.weights import hash_weights
from trainwright.records.episode import Episode
from trainwright.store.home import Home

_DRAFT_SECONDS = 86_400
"""A draft that is younger than this may still be being written."""


@dataclass(frozen=True)
class Removal:
    """A file or a folder that is not needed."""

    kind: str
    path: Path


@dataclass(frozen=True)
class Pruned:
    """What was removed, or in a dry run would be."""

    removals: Sequence[Removal]
    freed_bytes: int


def prune(home: Home, *, keep_best: int | None, unfinished: bool, dry_run: bool) -> Pruned:
    """Remove the weights that nobody asked for as a model, and what interrupted work has left behind.

    With `keep_best`, only that many models are kept for each task. With `unfinished`, the checkpoints of interrupted
    jobs are removed too, so that these would start from the beginning.
    """
    in_use = home.queue.keys_in_use()
    removals = [
        *_unwanted_weights(home, in_use, keep_best),
        *_checkpoints(home, in_use, unfinished=unfinished),
        *_drafts(home),
    ]
    freed_bytes = _bytes_only_in([removal.path for removal in removals])
    if not dry_run:
        for removal in removals:
            if removal.path.is_dir() and not removal.path.is_symlink():
                shutil.rmtree(removal.path)
            else:
                removal.path.unlink(missing_ok=True)
    return Pruned(removals, freed_bytes)


def _unwanted_weights(home: Home, in_use: set[str], keep_best: int | None) -> Iterator[Removal]:
    episodes = home.episodes.matching()
    kept = _episodes_to_keep(episodes, keep_best)
    kept_hashes: set[str | None] = set()
    unwanted_hashes: set[str | None] = set()
    for episode in episodes:
        folder, is_resumable = Path(episode.path), episode.reward is None
        copies = [(folder, episode.result, is_resumable or episode.id in kept)]
        for experiment in episode.experiments:
            is_model = episode.id in kept and experiment.number == episode.chosen
            copies.append(
                (folder / "experiments" / str(experiment.number), experiment.result, is_resumable or is_model)
            )
        for parent, result, is_kept in copies:
            (kept_hashes if is_kept else unwanted_hashes).add(_weights_of(result))
            if not is_kept and (parent / ADAPTER).is_dir():
                yield Removal("weights", parent / ADAPTER)

    for adapter in sorted(home.experiments_folder.glob(f"*/{ADAPTER}")):
        unwanted_hashes.add(hash_weights(adapter))
        yield Removal("weights", adapter)

    unwanted_hashes -= kept_hashes
    # The queue's own copy goes only if finished episodes used it, since an interrupted one may not have recorded it.
    for adapter in sorted(home.job_folder("").glob(f"*/{ADAPTER}")):
        key = adapter.parent.name
        if key not in in_use and home.queue.state(key) == "done":
            status = home.queue.status(key)
            weights = _weights_of(status) if isinstance(status, Result) else None
            if weights and weights in unwanted_hashes:
                yield Removal("weights", adapter)


def _episodes_to_keep(episodes: Sequence[Episode], keep_best: int | None) -> set[str]:
    """Return the episodes whose models stay: those that were run for their own sake, and each run's best per task."""
    kept: set[str] = set()
    counts: Counter[tuple[str | None, str]] = Counter()
    with_models = [episode for episode in episodes if episode.weights == "stored"]
    for episode in sorted(with_models, key=lambda episode: (episode.post, episode.started), reverse=True):
        group = (episode.run if keep_best is None else None, episode.task.name)
        most = keep_best if keep_best is not None else 1 if episode.run else len(episodes)
        if counts[group] < most:
            counts[group] += 1
            kept.add(episode.id)
    return kept


def _weights_of(result: Result | None) -> str | None:
    return result.trained.weights if result and result.trained else None


def _checkpoints(home: Home, in_use: set[str], *, unfinished: bool) -> Iterator[Removal]:
    # A provider may keep what a cancelled attempt had trained, in a folder that is named after the attempt.
    for folder in sorted([*home.checkpoint_folder("").glob("*"), *home.path.glob("providers/*/cancelled/*")]):
        key = folder.name.partition("-")[0]
        if key not in in_use and (unfinished or home.queue.state(key) == "done"):
            yield Removal("checkpoints of jobs", folder)


def _drafts(home: Home) -> Iterator[Removal]:
    for pattern in ("**/.*.draft", "training/*/checkpoints/*.draft"):
        for path in sorted(home.path.glob(pattern)):
            if time.time() - path.lstat().st_mtime > _DRAFT_SECONDS:
                yield Removal("half-written files", path)


def _bytes_only_in(paths: Sequence[Path]) -> int:
    """Return the size of the files that have no hard link outside these paths."""
    files = {file for path in paths for file in (path, *path.rglob("*")) if file.is_file() and not file.is_symlink()}
    stats = [file.stat() for file in files]
    links = Counter(stat.st_ino for stat in stats)
    return sum({stat.st_ino: stat.st_size for stat in stats if links[stat.st_ino] == stat.st_nlink}.values())
