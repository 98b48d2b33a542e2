"""Writes that a crash cannot leave half done."""

import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, making its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(path)
    try:
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_line(path: Path, record: dict[str, Any]) -> None:
    """Add a record to a JSON Lines file with a single write."""
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(record).encode() + b"\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole records of a JSON Lines file, which may be absent or still being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def link_tree(source: Path, target: Path, pattern: str = "*") -> None:
    """Give `target` the files of `source`, as hard links where the file system has them."""
    for path in sorted(source.rglob(pattern)):
        if path.is_file():
            destination = target / path.relative_to(source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            draft = _draft(destination)
            try:
                os.link(path, draft)
            except OSError:
                shutil.copyfile(path, draft)
            draft.replace(destination)
            draft.unlink(missing_ok=True)  # Renaming onto a link to the same file does nothing.


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft to fill. Its files go to `path`, which must be absent or empty, only if all went well."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists, and is not an empty folder")
    with tempfile.TemporaryDirectory() as draft:
        yield Path(draft)
        path.mkdir(parents=True, exist_ok=True)
        for entry in Path(draft).iterdir():
            shutil.move(entry, path)


def _draft(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.draft")
