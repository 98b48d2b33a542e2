"""The one place where a user's file becomes text, and text becomes a table."""

import codecs
import contextlib
import io
import json
import re
import tomllib
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from trainwright.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Unreadable(ValueError):
    """Bytes that are not text, or text that is not a table."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def decode(data: bytes) -> str:
    """Read UTF-8, UTF-16 or Windows-1252, with or without a BOM, and normalise the line ends."""
    return re.sub(r"\r+\n|\r", "\n", data.decode(_encoding(io.BytesIO(data))).lstrip("\ufeff"))


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Open a file of any size in the encodings that config files may have, or in this one. Raises ConfigError."""
    try:
        with path.open("rb") as file:
            found = _encoding(file, encoding)
        return path.open(encoding="utf-8-sig" if found == "utf-8" else found)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (Unreadable, LookupError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _encoding(file: BinaryIO, given: str | None = None) -> str:
    start = file.read(4)
    encodings = [given] if given else [name for mark, name in _MARKS if start.startswith(mark)][:1]
    if not encodings and start[:2].count(0) == 1:
        encodings = ["utf-16-le" if start[0] else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        file.seek(0)
        with contextlib.suppress(UnicodeError):
            if not any("\0" in text for text in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), encoding)):
                return encoding
    raise Unreadable(f"it is not {given or 'text'}: save it as UTF-8")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Unreadable(f"it is larger than {MAX_FILE_BYTES // 1024} KiB")
        return decode(data)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except Unreadable as error:
        raise ConfigError(f"{path}: {error}") from None


def parse(text: str, *, as_json: bool = False) -> dict[str, Any]:
    try:
        table = json.loads(text, object_pairs_hook=_unique) if as_json else tomllib.loads(text)
    except RecursionError:
        raise Unreadable(f"more than {MAX_NESTING} levels of nesting") from None
    except ValueError as error:
        match = re.search(r"line (\d+)", str(error))
        line = int(match[1]) if match else None if as_json else text.count("\n") + 1
        raise Unreadable(f"not valid {'JSON' if as_json else 'TOML'}: {error}", line) from None
    if not isinstance(table, dict):
        raise Unreadable("it must hold one JSON object")
    _check_nesting(table, 0)
    return table


def read_table(path: Path) -> dict[str, Any]:
    """Read a TOML file, or a JSON file if it is named so."""
    try:
        return parse(read_text(path), as_json=path.suffix.lower() == ".json")
    except Unreadable as error:
        raise ConfigError(f"{path}: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table


def _check_nesting(value: object, depth: int) -> None:
    if depth > MAX_NESTING:
        raise Unreadable(f"more than {MAX_NESTING} levels of nesting")
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check_nesting(part, depth + 1)
