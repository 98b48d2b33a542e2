"""Divides a taskset's tasks into the train split and the three held-out splits."""

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING

from trainwright import ConfigError, Item, digest
from trainwright_verifiers.config import TasksetOptions

if TYPE_CHECKING:
    from trainwright_verifiers.loading import LoadedTaskset

HELD_OUT_SPLITS = ("dev", "hidden", "test")
_PARTS = 5
"""Each held-out split gets one part of the tasks, up to its largest size, and the train split gets the rest."""
_LARGEST_SPLIT = 1000
_SMALLEST_SPLIT = 2


def read_taskset(options: TasksetOptions) -> "LoadedTaskset":
    """Load the taskset, or reuse it if its files have not changed."""
    from trainwright_verifiers.loading import load_taskset  # This imports verifiers, which takes seconds.

    path = Path(options.taskset)
    files = [path, *path.rglob("*")] if path.is_absolute() and path.exists() else []
    changes = [file.stat().st_mtime_ns for file in files if file.is_file() and "__pycache__" not in file.parts]
    return load_taskset(options.taskset, json.dumps(options.config), options.max_tasks, max(changes, default=0))


def content_of(item: Item) -> object:
    """Return what identifies a task. Tasks that differ only in their position or their name are the same."""
    return {key: value for key, value in item["data"].items() if key not in ("idx", "id", "name")}


@functools.lru_cache(maxsize=8)
def hash_of_splits(taskset: "LoadedTaskset") -> str:
    """Return a hash that changes whenever any split does."""
    return digest(divide(taskset))


@functools.lru_cache(maxsize=8)  # A family is created anew for each validation and each request.
def divide(taskset: "LoadedTaskset") -> dict[str, list[Item]]:
    """Return the items of each split, without repeats. A task's split depends only on the set of tasks."""
    by_content = {digest(content_of(item)): item for item in taskset.items}
    shuffled = [by_content[content] for content in sorted(by_content)]
    size = min(len(shuffled) // _PARTS, _LARGEST_SPLIT)
    if len(shuffled) < _PARTS:
        raise ConfigError(f"the taskset has {len(shuffled)} different tasks, and its splits need at least {_PARTS}")
    if size < _SMALLEST_SPLIT:  # The agent may see both dev and train tasks, so those two splits can share theirs.
        shared = shuffled[2 * _SMALLEST_SPLIT :]
        hidden, test = shuffled[:_SMALLEST_SPLIT], shuffled[_SMALLEST_SPLIT : 2 * _SMALLEST_SPLIT]
        return {"dev": shared, "hidden": hidden, "test": test, "train": shared}
    splits = {name: shuffled[index * size : (index + 1) * size] for index, name in enumerate(HELD_OUT_SPLITS)}
    return splits | {"train": shuffled[len(HELD_OUT_SPLITS) * size :]}
