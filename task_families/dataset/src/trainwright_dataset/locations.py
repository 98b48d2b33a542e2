"""Resolves, names and hashes what `file`, `test_file` and `dev_file` point to: a file or a data set."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from trainwright import ConfigError
from trainwright_dataset import hub

_DEFAULT_SPLITS = {"file": "train", "test_file": "test", "dev_file": "validation"}


def locate_files(options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the options with absolute paths, and with a split for each data set. Paths start at `folder`."""
    located = dict(options)
    for key, default_split in _DEFAULT_SPLITS.items():
        if not options.get(key):
            continue
        if data_set := hub.parse_location(options[key], folder):
            located[key] = str(data_set._replace(split=data_set.split or default_split))
        else:
            located[key] = str((folder / os.path.expanduser(options[key])).resolve())
    return located


def content_hash(location: str) -> str:
    """Return the SHA-256 of a file, or of a data set's rows. Raises ConfigError if they cannot be read."""
    if hub.parse_location(location):
        return hub.hash_rows(location)
    try:
        with open(location, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        advice = "" if Path(location).suffix else f". A Hugging Face data set is named as {hub.SYNTAX}"
        raise ConfigError(f"{location}: {error.strerror}{advice}") from None


def short_name(location: str) -> str:
    """Return a file's name, or a name such as gsm8k-main-test for a data set's split."""
    if data_set := hub.parse_location(location):
        parts = (Path(data_set.name.partition("@")[0]).name, data_set.config, data_set.split)
        return re.sub(r"[^\w-]+", "-", "-".join(filter(None, parts))).strip("-")
    return Path(location).name
