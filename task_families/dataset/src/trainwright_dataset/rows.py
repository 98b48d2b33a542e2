"""A CSV, TSV or JSON Lines file as rows of text, one at a time. No cell is ever converted, so 007 stays 007."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from trainwright import ConfigError, open_text
from trainwright_dataset.config import Reading

_DELIMITERS = ",;\t|"
_LINES_ABOVE_THE_HEADER = 50
_LONGEST_LINE = 1 << 20
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip")
_UNSEEN = str.maketrans("\u00a0\u202f", "  ", "\ufeff\u200b")

Row = tuple[int, dict[str, str]]
"""A line's number, and its cells under the names that were asked for."""


class Rows:
    """`wanted` columns must be there. An `optional` one that is not gives empty cells."""

    def __init__(self, path: Path, reading: Reading, wanted: Sequence[str], optional: Sequence[str] = ()) -> None:
        self._path, self._reading, self._wanted = path, reading, wanted
        self._names = {name: _plain(name) for name in (*wanted, *optional)}
        self.encoding = self.delimiter = ""

    def __iter__(self) -> Iterator[Row]:
        if self._path.suffix.lower() in _NOT_TEXT:
            raise ConfigError(f"{self._path}: save it as CSV, TSV or JSON Lines first")
        with open_text(self._path, self._reading.encoding) as file:
            self.encoding, lines = file.encoding, self._lines(file)
            top = list(itertools.islice(lines, _LINES_ABOVE_THE_HEADER))
            if not (first := next((line.strip() for line in top if line.strip()), "")):
                raise ConfigError(f"{self._path}: it is empty")
            if first.startswith("{") or self._path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
                yield from self._objects(itertools.chain(top, lines))
            else:
                above, header = self._header(top)
                yield from self._records(itertools.chain(top[above:], lines), above, header)

    def fault(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self._path}:{line}: {message}")

    def _lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise self.fault(number, f"a line may have {_LONGEST_LINE} characters. JSON takes one object on each")
            yield line.rstrip("\x1a")

    def _reader(self, lines: Iterator[str], delimiter: str, *, strict: bool) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self._reading.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)

    def _header(self, top: Sequence[str]) -> tuple[int, list[str]]:
        """The first line that names every wanted column, under any delimiter."""
        tried: list[tuple[int, str, list[str]]] = [
            (number, delimiter, next(self._reader(iter([line[:100_000]]), delimiter, strict=False), []))
            for number, line in enumerate(top, 1)
            for delimiter in _DELIMITERS
        ]
        for number, delimiter, cells in tried:
            header = list(map(_plain, cells))
            if all(self._names[name] in header for name in self._wanted):
                if twice := [name for name, plain in self._names.items() if header.count(plain) > 1]:
                    raise self.fault(number, f"two columns are named {twice[0]!r}")
                self.delimiter = delimiter
                return number, header
        number, _, cells = max(
            tried, key=lambda t: (sum(_plain(c) in self._names.values() for c in t[2]), len(t[2]) > 1)
        )
        raise self._lacking(number, cells)

    def _lacking(self, line: int, present: Sequence[str]) -> ConfigError:
        missing = [name for name in self._wanted if self._names[name] not in map(_plain, present)]
        there = ", ".join(repr(name[:40]) for name in present[:20])
        return self.fault(line, f"there is no column {missing[0]!r}, only {there}. Name them in a task file")

    def _records(self, lines: Iterator[str], above: int, header: list[str]) -> Iterator[Row]:
        places = {name: header.index(plain) for name, plain in self._names.items() if plain in header}
        width = max(place for place, name in enumerate(header, 1) if name)
        reader, line = self._reader(lines, self.delimiter, strict=True), above + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells[width:])):
                    advice = f'put a value that holds {self.delimiter!r} in "quotes"'
                    raise self.fault(line, f"it has {len(cells)} cells, and the header has {width}: {advice}")
                row = {name: _cell(cells[place]) for name, place in places.items() if place < len(cells)}
                if any(map(str.strip, cells)) and not self._is_header(row):
                    yield line, dict.fromkeys(self._names, "") | row
                line = above + reader.line_num + 1
        except csv.Error as error:
            advice = "If quotation marks in this file are plain text, set quoted = false"
            raise self.fault(line, f"a quotation mark is not closed, or is stray ({error}). {advice}") from None

    def _is_header(self, row: dict[str, str]) -> bool:
        """Files that were joined repeat it."""
        return bool(row) and all(len(cell) < 80 and _plain(cell) == self._names[name] for name, cell in row.items())

    def _objects(self, lines: Iterator[str]) -> Iterator[Row]:
        first = True
        for number, line in enumerate(lines, 1):
            if line := line.strip().lstrip("\ufeff"):
                found = self._object(number, line)
                cells = {_plain(key): value for key, value in found.items()}
                if first and any(self._names[name] not in cells for name in self._wanted):
                    raise self._lacking(number, list(found))
                first = False
                yield number, {name: self._text(number, name, cells.get(plain)) for name, plain in self._names.items()}

    def _object(self, number: int, line: str) -> dict[str, Any]:
        try:
            found = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise self.fault(number, "this is not one whole JSON object, which JSON Lines takes on each line")
        return found

    def _text(self, number: int, name: str, value: object) -> str:
        if isinstance(value, dict | list):
            raise self.fault(number, f"{name} must be text or a number, not a list or an object")
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise self.fault(number, f"{name} is not valid Unicode")
        return _cell(text)


def _cell(text: str) -> str:
    text = text.strip() if text.isascii() else unicodedata.normalize("NFC", text).translate(_UNSEEN).strip()
    # ="007" is how a spreadsheet is told to keep the zeros.
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", _cell(name)).casefold()
