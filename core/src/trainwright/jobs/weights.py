"""Identifies trained weights by their content."""

import hashlib
from pathlib import Path

from trainwright.rollout.digest import digest


def weight_files(folder: Path) -> dict[str, Path]:
    """Return the files of an adapter or a whole model, by their path inside `folder`."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def hash_weights(folder: Path) -> str | None:
    """Return a hash of the names and contents of a folder's files, or None if it has no files."""
    hashes = {}
    for name, path in weight_files(folder).items():
        with path.open("rb") as file:
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(hashes)[:32] if hashes else None
