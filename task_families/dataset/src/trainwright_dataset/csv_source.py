"""Reads CSV and TSV files, as programs and spreadsheets write them."""

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainwright_dataset.columns import Columns, column_key, describe_missing_column, find_field
from trainwright_dataset.config import ReadOptions
from trainwright_dataset.source import Record, RecordSource
from trainwright_dataset.values import clean

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_MAX_NAME_CHARACTERS = 1000
_MAX_CELL_CHARACTERS = 2**31 - 1
"""The most that the csv module accepts on every platform. Its default would refuse a cell of 128 KiB."""
_TEXT_FORMULA = re.compile(r'\s*="([^"]*)"\s*')
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")


class _HeaderCandidate(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


class CsvSource(RecordSource):
    """Finds a table's header and delimiter, and yields the rows below the header."""

    has_line_numbers = True

    def __init__(self, location: str, lines: Iterator[str], columns: Columns, options: ReadOptions) -> None:
        super().__init__(location)
        self._lines = lines
        self._columns = columns
        self._options = options

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        csv.field_size_limit(_MAX_CELL_CHARACTERS)
        first_lines = list(itertools.islice(self._lines, _HEADER_SEARCH_LINES))
        header = self._find_header(first_lines)
        self.delimiter = header.delimiter
        records = self._read_records(itertools.chain(first_lines[header.line :], self._lines), header)
        return self._without_a_total(records)

    def _reader(self, lines: Iterator[str], delimiter: str, *, strict: bool) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self._options.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)

    def _find_header(self, first_lines: Sequence[str]) -> _HeaderCandidate:
        """Return the first line that names every required column under some delimiter."""
        candidates = []
        for number, line in enumerate(first_lines, 1):
            for delimiter in _DELIMITERS:
                cells: list[str] = next(self._reader(iter([line]), delimiter, strict=False), [])
                names = [_unwrap(cell)[:_MAX_NAME_CHARACTERS] for cell in cells]
                candidates.append(_HeaderCandidate(number, delimiter, names))

        # A title such as "Messages" must not be taken for the header of a file of conversations.
        for candidate in sorted(candidates, key=lambda candidate: -self._named_columns(candidate)):
            if not self._columns.absent_from(candidate.cells):
                keys = [column_key(cell) for cell in candidate.cells]
                for name in self._columns.names:
                    if keys.count(column_key(name)) > 1:
                        raise self.error_at(candidate.line, f"two columns are named {name!r}: rename one of them")
                return candidate

        closest = max(candidates, key=lambda candidate: (self._named_columns(candidate), len(candidate.cells) > 1))
        missing = self._columns.absent_from(closest.cells)[0]
        raise self.error_at(closest.line, describe_missing_column(missing, dict.fromkeys(closest.cells)))

    def _named_columns(self, candidate: _HeaderCandidate) -> int:
        keys = set(map(column_key, candidate.cells))
        return sum(column_key(name) in keys for name in self._columns.required)

    def _read_records(self, lines: Iterator[str], header: _HeaderCandidate) -> Iterator[tuple[int, Record]]:
        indexes = {name: index for index, name in enumerate(header.cells) if self._columns.is_needed(name)}
        width = max(number for number, name in enumerate(header.cells, 1) if column_key(name))
        reader = self._reader(lines, header.delimiter, strict=True)
        line = header.line + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells[width:])):
                    advice = f'put a value that holds {header.delimiter!r} in "quotes"'
                    raise self.error_at(line, f"it has {len(cells)} cells, and the header has {width}: {advice}")
                record = {name: _unwrap(cells[index]) if index < len(cells) else "" for name, index in indexes.items()}
                if _repeats_the_header(record):
                    self.leave_out(line, "a repeat of the header")
                elif any(map(str.strip, cells)):
                    yield line, record
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            advice = "If quotation marks in this file are plain text, set quoted = false"
            raise self.error_at(line, f"a quotation mark is not closed, or is stray ({error}). {advice}") from None

    def _without_a_total(self, records: Iterator[tuple[int, Record]]) -> Iterator[tuple[int, Record]]:
        """Leave out a last row that a spreadsheet added as a total. Anywhere else, "total" is a question."""
        last = next(records, None)
        if last is None:
            return
        answers = _ColumnSum()
        for following in records:
            answers.add(find_field(last[1], self._options.answer))
            yield last
            last = following
        line, record = last
        label = find_field(record, self._options.prompt[0])
        is_labelled = isinstance(label, str) and clean(label).lower().rstrip(":") in _TOTAL_LABELS
        if is_labelled and answers.is_summarized_by(find_field(record, self._options.answer)):
            self.leave_out(line, "a last row that is the spreadsheet's total")
        else:
            yield last


class _ColumnSum:
    """Adds up a column twice, once for each decimal mark."""

    def __init__(self) -> None:
        self._cells = 0
        self._numbers = 0
        self._sums = {".": 0.0, ",": 0.0}

    def add(self, cell: object) -> None:
        readings = _read_number(cell)
        self._cells += 1
        self._numbers += bool(readings)
        for mark, number in readings.items():
            self._sums[mark] += number

    def is_summarized_by(self, cell: object) -> bool:
        """Return whether a cell is the column's sum, or is a number below a column that is not one of numbers."""
        readings = _read_number(cell)
        if 2 * self._numbers <= self._cells:
            return bool(readings) and self._cells > 0
        return any(math.isclose(number, self._sums[mark], abs_tol=0.005) for mark, number in readings.items())


def _read_number(cell: object) -> dict[str, float]:
    """Return a cell's value under each decimal mark with which it can be read."""
    readings = {}
    if isinstance(cell, str) and (text := cell.strip(" \u00a0$€£%"))[-1:].isdigit():
        for mark, separators in ((".", r"[,\s']"), (",", r"[.\s']")):
            with contextlib.suppress(ValueError):
                readings[mark] = float(re.sub(separators, "", text).replace(",", "."))
    return readings


def _unwrap(cell: str) -> str:
    """Return the text in a formula such as ="007", which people write to make a spreadsheet keep leading zeros."""
    formula = _TEXT_FORMULA.fullmatch(cell)
    return formula[1] if formula else cell


def _repeats_the_header(record: Record) -> bool:
    """Return whether a row repeats the header, as happens where two files were concatenated."""
    return all(len(cell) < 80 and column_key(cell) == column_key(name) for name, cell in record.items())
