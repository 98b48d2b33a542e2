"""File operations that a crash cannot leave half done."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replace a file's text in one step. The file's folder is created if it is missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_beside(path)
    try:
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def link_tree(source: Path, target: Path, pattern: str = "*", exclude: Collection[str] = ()) -> None:
    """Give `target` the files of `source` that match `pattern`, as hard links if possible and otherwise as copies.

    `exclude` names files directly inside `source` that are left out.
    """
    for path in sorted(source.rglob(pattern)):
        if not path.is_file() or path.relative_to(source).as_posix() in exclude:
            continue
        destination = target / path.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        draft = _draft_beside(destination)
        try:
            os.link(path, draft)
        except OSError:
            shutil.copyfile(path, draft)
        draft.replace(destination)
        # If the destination was already a link to this file, the rename did nothing and the draft is still there.
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill, and move its files to `path` if the block raises nothing.

    Raises FileExistsError unless `path` is absent or an empty folder.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists, and is not an empty folder")
    with tempfile.TemporaryDirectory() as draft:
        yield Path(draft)
        path.mkdir(parents=True, exist_ok=True)
        for entry in Path(draft).iterdir():
            shutil.move(entry, path)


def _draft_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.draft")
