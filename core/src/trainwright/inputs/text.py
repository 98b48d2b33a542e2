"""Decodes users' files into text, and parses TOML and JSON text into tables."""

import io
import json
import math
import re
import tomllib
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import charset_normalizer

from trainwright.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 16

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MAX_CHAOS = 0.2
"""charset-normalizer's default limit on how garbled a text may look."""
_SAMPLE_BYTES = 1024
_READ_SIZE = 1 << 20


class Unreadable(ValueError):
    """Raised for bytes that are not text, or text that is not a table. `line` is set if the line is known."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, drop a byte order mark, and turn every line end into "\\n".

    Raises Unreadable if the data is not text in one of these encodings.
    """
    encoding = _detect_encoding(io.BytesIO(data))
    _check_is_text(io.BytesIO(data), encoding)
    return normalize_line_ends(data.decode(encoding).lstrip("\ufeff"))


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Open a text file of any size for reading.

    Without `encoding`, the file may be UTF-8, UTF-16, UTF-32 or Windows-1252. The whole file is checked first, so
    reading it will not fail halfway. Raises ConfigError if the file cannot be opened or decoded.
    """
    try:
        with path.open("rb") as file:
            encoding = encoding or _detect_encoding(file)
            _check_is_text(file, encoding)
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


def _detect_encoding(file: BinaryIO) -> str:
    """Return the encoding that charset-normalizer finds for a sample of the file, or raise Unreadable."""
    sample = _read_sample(file)
    matches = charset_normalizer.from_bytes(
        sample,
        cp_isolation=_ENCODINGS,
        threshold=math.inf,  # The default rejects valid text that is full of symbols or accents.
        preemptive_behaviour=False,  # A comment such as "coding: cp1252" may be out of date.
    )
    matches_by_encoding = {
        encoding: match
        for match in matches
        for encoding in match.could_be_from_charset
        if "\0" not in sample.decode(encoding)
    }
    # Almost any bytes are valid UTF-16, and the library often ranks it first for a short sample. So UTF-16 comes last,
    # and without a byte order mark it must also look like text.
    if "utf_8" in matches_by_encoding:
        return "utf-8"
    if "cp1252" in matches_by_encoding:
        return "cp1252"
    for encoding, match in matches_by_encoding.items():
        if match.bom or match.chaos < _MAX_CHAOS:
            return encoding
    raise Unreadable("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: save it as UTF-8")


def _read_sample(file: BinaryIO) -> bytes:
    """Return the bytes that lead up to the file's first non-ASCII byte, and the rest of that line.

    A sample bounds memory. Ending it early also keeps a stray byte on a later line from making a UTF-8 file look like
    Windows-1252: `_check_is_text` reports that byte.
    """
    offset = _find_non_ascii(file)
    if offset is None:
        file.seek(0)
        return file.read(_SAMPLE_BYTES)
    # In every supported encoding, a character ends after a multiple of four bytes if the last two are ASCII.
    end = offset - offset % 4
    start = max(0, end - _SAMPLE_BYTES)
    file.seek(start)
    sample = bytearray(file.read(end - start) + file.read(4))
    line_has_ended = False
    while not (line_has_ended and sample[-2:].isascii()) and (more := file.read(4)):
        sample += more
        line_has_ended = line_has_ended or b"\n" in more or b"\r" in more or len(sample) > 2 * _SAMPLE_BYTES
    return bytes(sample)


def _find_non_ascii(file: BinaryIO) -> int | None:
    while block := file.read(_READ_SIZE):
        if not block.isascii() and (match := re.search(rb"[\x80-\xff]", block)):
            return file.tell() - len(block) + match.start()
    return None


def _check_is_text(file: BinaryIO, encoding: str) -> None:
    """Raise Unreadable unless the whole file is valid in `encoding` and has no NUL character. This closes the file."""
    file.seek(0)
    line = 1
    with io.TextIOWrapper(file, encoding) as reader:
        try:
            while text := reader.readline(_READ_SIZE):
                if "\0" in text:
                    raise Unreadable(f"it is not text, since line {line} has a NUL character: save it as UTF-8", line)
                line += text.count("\n")
        except UnicodeDecodeError as error:
            # The reader decodes ahead, so the bad byte may be several lines after the last line that it returned.
            unread = error.object[: error.start].decode(encoding, errors="replace")
            line += normalize_line_ends(unread).count("\n")
            problem = f"line {line} has the byte 0x{error.object[error.start]:02X}, which is not valid {encoding}"
            raise Unreadable(f"{problem}: retype that character, and save the file as UTF-8", line) from None
        except UnicodeError as error:
            raise Unreadable(f"it is not {encoding} ({error}): save it as UTF-8") from None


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
