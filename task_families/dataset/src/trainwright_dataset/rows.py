"""Streams a CSV, TSV or JSON Lines file as rows of text. Cells are never converted, so 007 stays 007."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from trainwright import ConfigError, open_text, parse_json_lines
from trainwright_dataset.config import ReadOptions

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_MAX_LINE_CHARACTERS = 1 << 20
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DOS_END_OF_FILE = "\x1a"
_INVISIBLE_CHARACTERS = str.maketrans("\u00a0\u202f", "  ", "\ufeff\u200b")
"""This table turns no-break spaces into plain spaces, and removes zero-width characters."""

Row = tuple[int, dict[str, str]]
"""A row's line number, and its cells under the column names that the caller asked for."""


class _HeaderCandidate(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


class RowReader:
    """Iterates over a file's rows, and raises ConfigError with a line number if the file is malformed.

    The `required` columns must exist. A missing `optional` column gives empty cells. Column names match whatever their
    case and spacing. `encoding` and `delimiter` are set once iteration has started.
    """

    def __init__(self, path: Path, options: ReadOptions, required: Sequence[str], optional: Sequence[str] = ()) -> None:
        self._path = path
        self._options = options
        self._required = required
        self._column_keys = {name: _column_key(name) for name in (*required, *optional)}
        self.encoding = ""
        self.delimiter = ""

    def __iter__(self) -> Iterator[Row]:
        suffix = self._path.suffix.lower()
        if suffix in _BINARY_SUFFIXES:
            raise ConfigError(f"{self._path}: this format cannot be read: save it as CSV, TSV or JSON Lines first")
        with open_text(self._path, self._options.encoding) as file:
            self.encoding = file.encoding
            lines = self._read_lines(file)
            first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
            first_text = next((line.strip() for line in first_lines if line.strip()), "")
            if not first_text:
                raise ConfigError(f"{self._path}: it is empty")
            if first_text.startswith("{") or suffix in _JSON_SUFFIXES:
                yield from self._read_json_rows(itertools.chain(first_lines, lines))
            else:
                header_line, header = self._find_header(first_lines)
                yield from self._read_csv_rows(itertools.chain(first_lines[header_line:], lines), header_line, header)

    def error_at(self, line: int, message: str) -> ConfigError:
        """Return an error that names the file and the line."""
        return ConfigError(f"{self._path}:{line}: {message}")

    def _read_lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == _MAX_LINE_CHARACTERS:
                problem = f"this line reaches the limit of {_MAX_LINE_CHARACTERS} characters"
                raise self.error_at(number, f"{problem}: put each row or JSON object on a line of its own")
            yield line.rstrip(_DOS_END_OF_FILE)

    def _csv_reader(self, lines: Iterator[str], delimiter: str, *, strict: bool) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self._options.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)

    def _find_header(self, first_lines: Sequence[str]) -> tuple[int, list[str]]:
        """Find the first line that names every required column under some delimiter, and set `delimiter`.

        Return that line's number and its column keys.
        """
        candidates = []
        for number, line in enumerate(first_lines, 1):
            for delimiter in _DELIMITERS:
                # The line is cut to stay under the csv module's limit on the size of a cell.
                reader = self._csv_reader(iter([line[:100_000]]), delimiter, strict=False)
                candidates.append(_HeaderCandidate(number, delimiter, next(reader, [])))

        for candidate in candidates:
            header = [_column_key(cell) for cell in candidate.cells]
            if all(self._column_keys[name] in header for name in self._required):
                for name, key in self._column_keys.items():
                    if header.count(key) > 1:
                        raise self.error_at(candidate.line, f"two columns are named {name!r}: rename one of them")
                self.delimiter = candidate.delimiter
                return candidate.line, header

        closest = max(candidates, key=self._header_likeness)
        raise self._missing_column_error(closest.line, closest.cells)

    def _header_likeness(self, candidate: _HeaderCandidate) -> tuple[int, bool]:
        known_columns = sum(_column_key(cell) in self._column_keys.values() for cell in candidate.cells)
        return known_columns, len(candidate.cells) > 1

    def _missing_column_error(self, line: int, present: Sequence[str]) -> ConfigError:
        present_keys = {_column_key(name) for name in present}
        missing = next(name for name in self._required if self._column_keys[name] not in present_keys)
        listing = ", ".join(repr(name[:40]) for name in present[:20])
        return self.error_at(line, f"there is no column {missing!r}, only {listing}. Name them in a task file")

    def _read_csv_rows(self, lines: Iterator[str], header_line: int, header: list[str]) -> Iterator[Row]:
        indexes = {name: header.index(key) for name, key in self._column_keys.items() if key in header}
        width = max(number for number, key in enumerate(header, 1) if key)
        reader = self._csv_reader(lines, self.delimiter, strict=True)
        line = header_line + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells[width:])):
                    advice = f'put a value that holds {self.delimiter!r} in "quotes"'
                    raise self.error_at(line, f"it has {len(cells)} cells, and the header has {width}: {advice}")
                row = {name: _clean_cell(cells[index]) for name, index in indexes.items() if index < len(cells)}
                if any(map(str.strip, cells)) and not self._is_repeated_header(row):
                    yield line, dict.fromkeys(self._column_keys, "") | row
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            advice = "If quotation marks in this file are plain text, set quoted = false"
            raise self.error_at(line, f"a quotation mark is not closed, or is stray ({error}). {advice}") from None

    def _is_repeated_header(self, row: dict[str, str]) -> bool:
        """Return whether a row repeats the header, as happens where two files were concatenated."""
        return bool(row) and all(
            len(cell) < 80 and _column_key(cell) == self._column_keys[name] for name, cell in row.items()
        )

    def _read_json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        is_first_row = True
        # Files that were concatenated can have a byte order mark on any line.
        texts = (line.strip().lstrip("\ufeff") for line in lines)
        as_text = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}
        for number, record in parse_json_lines(texts, self._path, **as_text):
            if not isinstance(record, dict):
                raise self.error_at(number, "this is not one whole JSON object: each line must be one object")
            values = {_column_key(name): value for name, value in record.items()}
            if is_first_row and any(self._column_keys[name] not in values for name in self._required):
                raise self._missing_column_error(number, list(record))
            is_first_row = False
            row = {name: self._json_cell(number, name, values.get(key)) for name, key in self._column_keys.items()}
            yield number, row

    def _json_cell(self, line: int, name: str, value: object) -> str:
        if value is None:
            return ""
        if isinstance(value, dict | list):
            raise self.error_at(line, f"{name} must be text or a number, not a list or an object")
        text = value if isinstance(value, str) else json.dumps(value)
        # A JSON escape can produce half of a surrogate pair, which cannot be encoded.
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise self.error_at(line, f"{name} is not valid Unicode: correct its \\u escapes")
        return _clean_cell(text)


def _clean_cell(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE_CHARACTERS)
    text = text.strip()
    # People write ="007" to make a spreadsheet keep the leading zeros.
    if text.startswith('="') and text.endswith('"'):
        return text[2:-1]
    return text


def _column_key(name: str) -> str:
    """Normalize a column name, so that case, spaces, underscores and hyphens do not matter."""
    return re.sub(r"[\s_-]+", " ", _clean_cell(name)).casefold()
