"""Reads JSON Lines, JSON arrays, and objects that wrap the rows."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainwright import ConfigError, parse_json_lines
from trainwright_dataset.source import Record, RecordSource
from trainwright_dataset.values import NUMBERS_AS_WRITTEN

MAX_DOCUMENT_BYTES = 1 << 30
"""The limit for JSON that is not JSON Lines, because it is parsed in memory as a whole."""
_DECODER = json.JSONDecoder(**NUMBERS_AS_WRITTEN)
# Files that were concatenated can have a byte order mark before any value.
_SPACE = re.compile(r"[\s\ufeff]*")


class JsonSource(RecordSource):
    """Yields the objects of a JSON file. `is_row` tells a file's only row from an object that wraps the rows."""

    def __init__(self, location: str, lines: Iterator[str], is_row: Callable[[Record], bool]) -> None:
        super().__init__(location)
        self._lines = lines
        self._is_row = is_row

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        lines, preview = itertools.tee(self._lines)
        first_lines = list(itertools.islice(filter(str.strip, preview), 2))
        del preview  # Otherwise tee would keep every line in memory.
        if len(first_lines) == 2 and _is_one_object(first_lines[0]):
            self.has_line_numbers = True
            texts = (line.strip().lstrip("\ufeff") for line in lines)
            values = parse_json_lines(texts, self.location, **NUMBERS_AS_WRITTEN)
        else:
            values = self._read_document(lines)
        for position, value in values:
            if not isinstance(value, dict):
                raise self.error_at(position, "this is not one whole JSON object, as each row must be")
            yield position, value

    def _read_document(self, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
        if Path(self.location).stat().st_size > MAX_DOCUMENT_BYTES:
            problem = f"it is larger than the limit of {MAX_DOCUMENT_BYTES >> 30} GiB for one JSON document"
            raise ConfigError(f"{self.location}: {problem}: save it as JSON Lines or Parquet")
        values = list(self._parse_values("".join(lines)))
        if all(isinstance(value, list) for _, value in values):
            return enumerate((row for _, rows in values for row in rows), 1)
        if len(values) == 1 and isinstance(values[0][1], dict) and (rows := self._unwrap(values[0][1])):
            return enumerate(rows, 1)
        self.has_line_numbers = True
        return iter(values)

    def _parse_values(self, text: str) -> Iterator[tuple[int, Any]]:
        """Yield each top-level value and its first line. Programs such as jq write several, one after another."""
        line, start, end = 1, 0, 0
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            line += text.count("\n", start, space.end())
            start = space.end()
            try:
                value, end = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                problem = f"it is not valid JSON: {error.msg} (column {error.colno})"
                raise ConfigError(f"{self.location}:{error.lineno}: {problem}") from None
            except RecursionError:
                raise ConfigError(f"{self.location}:{line}: this value is nested too deeply") from None
            yield line, value

    def _unwrap(self, document: Record) -> list[Any] | None:
        """Return the rows that a file's only object holds, or None if it holds none."""
        if self._is_row(document):
            return _rows_from_columns(document)
        lists = [key for key, value in document.items() if isinstance(value, list) and _holds_objects(value)]
        with_rows = [key for key in lists if any(isinstance(row, dict) and self._is_row(row) for row in document[key])]
        if len(with_rows) > 1:
            problem = f"it has several lists of rows ({', '.join(map(repr, with_rows))})"
            raise ConfigError(f"{self.location}: {problem}: save each list as a file of its own")
        if with_rows or len(lists) == 1:
            return list(document[(with_rows or lists)[0]])
        return None


def _holds_objects(values: list[Any]) -> bool:
    return any(isinstance(value, dict) for value in values)


def _is_one_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(_DECODER.decode(line.strip()), dict)
    except (ValueError, RecursionError):
        return False


def _rows_from_columns(document: Record) -> list[Record] | None:
    """Return the rows of a table that is stored column by column, as pandas does by default, or else None."""
    columns = {}
    for name, column in document.items():
        if isinstance(column, list) and not all(isinstance(cell, dict) for cell in column):
            column = {str(index): cell for index, cell in enumerate(column)}
        if not isinstance(column, dict):
            return None
        columns[name] = column
    first, *others = columns.values()
    if not others or any(column.keys() != first.keys() for column in others):
        return None
    return [{name: column[index] for name, column in columns.items()} for index in first]
