"""The large parts of jobs and requests, such as a data set. A home stores each of them once, under its SHA-256 hash."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import to_json

from trainwright.disk import write_atomically
from trainwright.errors import TrainwrightError
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.recipe import Recipe

LARGE_CHARACTERS = 64 * 1024
"""A shorter text stays inside the record that it belongs to."""
_FOLDER = "files"
_TEXTS_IN_MEMORY = 4

_Record = TypeVar("_Record", Bundle, Recipe)


class LostFileError(TrainwrightError):
    """A stored file is missing or damaged."""


class LargeFiles:
    """Converts bundles and recipes to and from JSON that refers to their large parts by paths inside the home.

    In that JSON, `stored_files` lists the job's files that have such a path in place of their text, and `stored_items`
    is the path of a bundle's items.
    """

    def __init__(self, home: Path) -> None:
        self._home = home

    def dump(self, record: Bundle | Recipe, *, indent: int | None = None) -> str:
        """Return a record's JSON, once its large parts are safely on disk. A lost file is written again."""
        document = record.model_dump(mode="json")
        files = record.job.files if record.job else {}
        if paths := {name: self._store(text) for name, text in files.items() if len(text) >= LARGE_CHARACTERS}:
            document["job"]["files"] |= paths
            document["stored_files"] = list(paths)
        if len(items := _as_json(document.get("items"))) >= LARGE_CHARACTERS:
            document |= {"items": [], "stored_items": self._store(items)}
        return _as_json(document, indent)

    def load(self, record_type: type[_Record], text: str | bytes) -> _Record:
        """Return the whole record that `dump` was given. Raises LostFileError."""
        record, document = record_type.model_validate_json(text), json.loads(text)
        parts: dict[str, Any] = {}
        if record.job and "stored_files" in document:
            texts = {name: self._read(record.job.files[name]) for name in document["stored_files"]}
            parts["job"] = record.job.model_copy(update={"files": record.job.files | texts})
        if "stored_items" in document:
            parts["items"] = tuple(json.loads(self._read(document["stored_items"])))
        return record.model_copy(update=parts)

    def _store(self, text: str) -> str:
        name = f"{_FOLDER}/{_sha256(text)}"
        with contextlib.suppress(LostFileError):
            self._read(name)
            return name
        write_atomically(self._home / name, text)
        for folder in (self._home / _FOLDER, self._home):  # The file's name must survive a power cut too.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return name

    def _read(self, name: str) -> str:
        path = self._home / name
        try:
            stat = path.stat()
            text = _read_if_intact(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns))
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        else:
            if text is not None:
                return text
            problem = "is damaged"
        raise LostFileError(
            f"{path} holds a job's data, and {problem}: restore it from a copy of the home, or run the same task on "
            "the same data again, which stores it anew"
        )


@functools.lru_cache(maxsize=_TEXTS_IN_MEMORY)
def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@functools.lru_cache(maxsize=_TEXTS_IN_MEMORY)
def _read_if_intact(path: Path, version: tuple[int, ...]) -> str | None:
    """Return a file's text, or None if its hash is not its name. The file is read again only for a new `version`."""
    content = path.read_bytes()
    return content.decode() if hashlib.sha256(content).hexdigest() == path.name else None


def _as_json(value: object, indent: int | None = None) -> str:
    return to_json(value, indent=indent, inf_nan_mode="null").decode()
