"""Decodes users' files into text, and parses TOML and JSON text into tables."""

import codecs
import json
import re
import tomllib
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

from trainwright.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 16

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class Unreadable(ValueError):
    """Raised for bytes that are not text, or text that is not a table. `line` is set if the line is known."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, drop a byte order mark, and turn every line end into "\\n".

    Raises Unreadable if the data is not text in one of these encodings.
    """
    return normalize_line_ends(_decode_as(data, _encoding_of(data)).lstrip("\ufeff"))


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Open a text file for reading. Without `encoding`, it may be UTF-8, UTF-16, UTF-32 or Windows-1252.

    The whole file is checked first, so reading never fails halfway. Raises ConfigError if it cannot be read.
    """
    try:
        data = path.read_bytes()
        encoding = codecs.lookup(encoding or _encoding_of(data)).name
        _decode_as(data, encoding)
        return path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (Unreadable, LookupError) as error:
        raise ConfigError(f"{path}: {error}") from None


def read_text(path: Path) -> str:
    """Read and decode a file of at most MAX_FILE_BYTES. Raises ConfigError if that is not possible."""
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
    """Parse a TOML document or a JSON object. Raises Unreadable if it is invalid or nested too deeply."""
    try:
        table = json.loads(text, object_pairs_hook=_reject_duplicate_keys) if as_json else tomllib.loads(text)
    except RecursionError:
        raise Unreadable(f"more than {MAX_NESTING} levels of nesting") from None
    except ValueError as error:
        line = None
        if match := re.search(r"line (\d+)", str(error)):
            line = int(match[1])
        elif not as_json:
            # tomllib gives no line number for an error at the end of the document.
            line = text.count("\n") + 1
        raise Unreadable(f"not valid {'JSON' if as_json else 'TOML'}: {error}", line) from None
    if not isinstance(table, dict):
        raise Unreadable("it must hold one JSON object")
    _check_nesting(table, depth=0)
    return table


def read_table(path: Path) -> dict[str, Any]:
    """Read a file as JSON if its name ends in .json, and otherwise as TOML. Raises ConfigError if it is invalid."""
    try:
        return parse(read_text(path), as_json=path.suffix.lower() == ".json")
    except Unreadable as error:
        raise ConfigError(f"{path}: {error}") from None


def _encoding_of(data: bytes) -> str:
    candidates = ["utf_8"] if _is_mostly_utf8(data) else _ENCODINGS
    match = charset_normalizer.from_bytes(data, cp_isolation=candidates).best()
    if match is None:
        raise Unreadable(
            "it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or it mixes two of them, as pasted text can: "
            "save it as UTF-8"
        )
    return match.encoding


def _is_mostly_utf8(data: bytes) -> bool:
    """Recognise UTF-8 with a stray byte or a few rare symbols, which the library would take for Windows-1252."""
    beyond_ascii = re.findall("[^\0-\x7f]", data.decode("utf-8", errors="replace"))
    return bool(beyond_ascii) and 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii)


def _decode_as(data: bytes, encoding: str) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise Unreadable(f"it is not {encoding} ({error}): save it as UTF-8") from None
    if "\0" in text:
        raise Unreadable("it is not text, because it has NUL characters: save it as UTF-8")
    return text


def normalize_line_ends(text: str) -> str:
    """Turn every line end into "\\n"."""
    return re.sub(r"\r+\n|\r", "\n", text)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table


def _check_nesting(value: object, depth: int) -> None:
    if depth > MAX_NESTING:
        raise Unreadable(f"more than {MAX_NESTING} levels of nesting")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            _check_nesting(child, depth + 1)
