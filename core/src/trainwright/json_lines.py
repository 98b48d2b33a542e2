"""Reads and writes JSON Lines, the format of metrics, transcripts, journals and many data sets."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainwright.disk import write_atomically
from trainwright.errors import ConfigError


def parse_json_lines(lines: Iterable[str], source: object, **options: Any) -> Iterator[tuple[int, Any]]:
    """Yield the line number and the value of each line that is not blank.

    `options` are passed to `json.loads`. Raises ConfigError, naming `source` and the line, for invalid JSON.
    """
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line, **options)
        except (ValueError, RecursionError) as error:
            message = f"this is not one whole JSON object, as each line must be. It is not valid JSON: {error}"
            raise ConfigError(f"{source}:{number}: {message}") from None
        yield number, value


class JsonLinesReader:
    """Follows a JSON Lines file that another process appends to. The file need not exist yet."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self) -> list[Any]:
        """Return the records added since the last call. A last line that is still being written is left for later."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            complete, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(complete) + len(newline)
        return [value for _, value in parse_json_lines(complete.decode().split("\n"), self._path)]


def read_json_lines(path: Path) -> list[Any]:
    """Return the complete records of a file that a program wrote. The file may be absent or still being written."""
    return JsonLinesReader(path).read_new()


def append_json_line(path: Path, record: Mapping[str, Any]) -> None:
    """Append a record with a single write, so that a reader never sees two records mixed."""
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(record).encode() + b"\n")


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replace a file with these records in one step."""
    write_atomically(path, "".join(json.dumps(record) + "\n" for record in records))
