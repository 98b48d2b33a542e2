"""Loads one split of a Hugging Face data set, from the Hub or from a folder, with the datasets library."""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from trainwright import ConfigError

PREFIX = "hf:"
SYNTAX = "hf:OWNER/NAME, hf:OWNER/NAME:SPLIT or hf:OWNER/NAME:CONFIG:SPLIT"
_LOCATION = re.compile(
    r"(?P<prefix>hf:(//(datasets/)?)?)?(?P<name>.+?)((:(?P<config>[^:/\[\]]+))?:(?P<split>\w[\w.-]*(\[[^/]*\])?))?"
)


class DataSetName(NamedTuple):
    name: str
    """The name on the Hub, which may end in @REVISION, or the absolute path of a folder."""
    config: str | None
    split: str | None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def __str__(self) -> str:
        text = ":".join(filter(None, self))
        return text if self.is_local else PREFIX + text


def parse_location(location: str, folder: Path = Path()) -> DataSetName | None:
    """Return the data set that a location names, or None if it names a file.

    A relative path starts at `folder`. Raises ConfigError if the location is hf: and a path, and is not a folder.
    """
    parts = _LOCATION.fullmatch(location)
    if not parts or os.path.isfile(folder / os.path.expanduser(location)):
        return None
    name = parts["name"]
    path = folder / os.path.expanduser(name)
    if os.path.isdir(path):
        return DataSetName(str(path.resolve()), parts["config"], parts["split"])
    if not parts["prefix"]:
        return None
    if name.startswith((".", "/", "~")):
        raise ConfigError(f"{location}: there is no such folder")
    return DataSetName(name, parts["config"], parts["split"])


def load(location: str) -> Any:
    """Return a split as a `datasets.Dataset`. Raises ConfigError if it cannot be loaded."""
    name = parse_location(location)
    assert name is not None
    return _load(name, _folder_version(Path(name.name)) if name.is_local else "")


def hash_rows(location: str) -> str:
    """Return a SHA-256 of a split's rows and class names. Raises ConfigError if the split cannot be loaded."""
    return _hash_rows(load(location))


@functools.lru_cache(maxsize=3)
def _hash_rows(data_set: Any) -> str:
    labels = {name: getattr(feature, "names", None) for name, feature in data_set.features.items()}
    digest = hashlib.sha256(repr(labels).encode())
    for batch in data_set.with_format("arrow").iter(1024):
        digest.update(repr(batch.to_pylist()).encode())
    return digest.hexdigest()


def _folder_version(folder: Path) -> str:
    """Return a text that changes whenever a file in a folder does."""
    files = {path: path.stat() for path in sorted(folder.rglob("*")) if path.is_file()}
    states = [(str(path), state.st_size, state.st_mtime_ns) for path, state in files.items()]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=3)
def _load(name: DataSetName, folder_version: str) -> Any:
    """Load a split once in a process, although a task's rows are read several times."""
    import datasets

    split = name.split or "train"
    try:
        if not name.is_local:
            repository, _, revision = name.name.partition("@")
            return datasets.load_dataset(repository, name.config, split=split, revision=revision or None)
        if Path(name.name, "dataset_dict.json").is_file():
            splits = datasets.load_from_disk(name.name)
            if split not in splits:
                raise ValueError(f"it has no split {split!r}, only {', '.join(splits)}")
            return splits[split]
        if Path(name.name, "state.json").is_file():
            return datasets.load_from_disk(name.name)
        # In its usual cache, the library would find the old rows of a folder whose files have changed.
        cache = Path(datasets.config.HF_DATASETS_CACHE, "trainwright", folder_version)
        return datasets.load_dataset(name.name, name.config, split=split, cache_dir=str(cache))
    # The library's errors, and those of the network and of the parsers beneath it, share no base class.
    except Exception as error:
        cause = " ".join(f"{error} {error.__cause__ or ''}".split()).rstrip(".")
        raise ConfigError(f"{name}: the data set cannot be loaded: {cause}. Name a data set as {SYNTAX}") from None
