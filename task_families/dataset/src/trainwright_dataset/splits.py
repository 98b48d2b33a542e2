"""Turns a file's rows into items, removes repeats, and assigns each item to a split by a hash of its content.

The hash gives each item a position, and each split is a range of positions. The items are sorted in a temporary
SQLite database on disk, so memory does not grow with the file.
"""

import contextlib
import functools
import hashlib
import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainwright import ConfigError, Item
from trainwright_dataset.config import ReadOptions
from trainwright_dataset.graders import as_number, plain
from trainwright_dataset.numeric import infer_decimal_mark, normalize_number
from trainwright_dataset.rows import RowReader

MAX_EVAL_ITEMS = 10_000
MAX_SPLIT_BYTES = 16 << 20
_EVAL_SPLITS = ("hidden", "dev", "test")
_EVAL_SHARE = 0.15
"""The share of the rows that goes to each evaluation split."""
_MIN_TRAIN_ROWS = 16
_MIN_ROWS_PER_SPLIT = 2
_POSITION_BYTES = 7
_POSITION_COUNT = 1 << (8 * _POSITION_BYTES)
_MIN_POSITIONS_FOR_FIXED_RANGES = 200


@dataclass(frozen=True)
class Splits:
    """A file's train, dev, hidden and test splits, with counts of the rows that were left out."""

    lines: Mapping[str, list[str]]
    """The items of each split as JSON, up to the limits on their number and size."""
    sizes: Mapping[str, int]
    """The number of items in each split before those limits."""
    repeated: int
    """The number of rows that repeat another row."""
    conflicting: int
    """The number of rows whose question appears with different answers."""
    incomplete: int
    """The number of rows that lack a prompt or an answer, or that hold a spreadsheet's total."""
    first_incomplete: int | None
    """The line number of the first incomplete row."""
    encoding: str

    @property
    def max_eval_items(self) -> int:
        return min(len(self.lines[name]) for name in _EVAL_SPLITS)


class ParsedRow(NamedTuple):
    line: int
    item: Item
    """The item has no "prompt" or no "answer" if the row left that cell empty."""
    group: str
    """The row's value in the `group_by` column, or "" if there is none."""


def file_hash(path: Path) -> str:
    """Return a file's SHA-256. Raises ConfigError if the file cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def read_items(reader: RowReader, options: ReadOptions) -> Iterator[ParsedRow]:
    """Turn each row into an item. Raises ConfigError if an answer does not suit the grader or the choices."""
    decimal_mark = None
    if options.grader == "numeric":
        answers = ((line, row[options.answer]) for line, row in reader)
        decimal_mark = options.decimal or infer_decimal_mark(reader, answers)
    choices = {plain(choice): choice for choice in options.choices}

    for line, row in reader:
        written_answer = row[options.answer]
        answer: str | None = written_answer
        if answer and decimal_mark:
            answer = normalize_number(answer, decimal_mark)
            if not answer:
                problem = f'{written_answer[:40]!r} is not a plain number, as grader = "numeric" needs'
                raise reader.error_at(line, f"{problem}: correct it, or choose another grader")
        if answer and choices:
            answer = choices.get(plain(answer))
            if not answer:
                problem = f"{written_answer[:40]!r} is none of the choices"
                raise reader.error_at(line, f"{problem}: correct it, or add it to choices")

        item: Item = {}
        if prompt := _build_prompt(row, options.prompt):
            item["prompt"] = prompt
        if answer:
            item["answer"] = answer
        if options.keep:
            item["row"] = {name: row[name] for name in options.keep}
        yield ParsedRow(line, item, row.get(options.group_by or "", ""))


@functools.lru_cache(maxsize=8)
def load_splits(options: ReadOptions, sha256: str) -> Splits:
    """Read and split a file.

    Raises ConfigError if the file is malformed, has too few rows, or does not have the hash `sha256`.
    """
    path = Path(options.file)
    columns = [*options.prompt, options.answer, *options.keep]
    if options.group_by:
        columns.append(options.group_by)
    reader = RowReader(path, options, required=columns)

    with contextlib.closing(sqlite3.connect("")) as db:
        incomplete, first_incomplete = _store_items(db, read_items(reader, options))
        if file_hash(path) != sha256:
            raise ConfigError(f"{path} has changed since its task was loaded: restore the file, or load the task again")
        ranges = _position_ranges(db)
        sizes = {name: _count_items(db, positions) for name, positions in ranges.items()}
        if sizes["train"] < _MIN_TRAIN_ROWS or min(sizes.values()) < _MIN_ROWS_PER_SPLIT:
            raise _too_few_rows_error(options, sum(sizes.values()), incomplete)

        # The train split has one more row, which becomes the worked example.
        max_items = dict.fromkeys(_EVAL_SPLITS, MAX_EVAL_ITEMS) | {"train": options.train_rows + 1}
        lines = {name: list(_first_items(db, positions, max_items[name])) for name, positions in ranges.items()}
        sql = "SELECT TOTAL((copies - 1) * consistent), TOTAL(copies * NOT consistent) FROM items"
        repeated, conflicting = map(int, db.execute(sql).fetchone())
    return Splits(lines, sizes, repeated, conflicting, incomplete, first_incomplete, reader.encoding)


def _build_prompt(row: Mapping[str, str], columns: tuple[str, ...]) -> str:
    if len(columns) == 1:
        return row[columns[0]]
    return "\n".join(f"{name}: {row[name]}" for name in columns if row[name])


def _store_items(db: sqlite3.Connection, rows: Iterator[ParsedRow]) -> tuple[int, int | None]:
    """Create the table `items`, with one entry for each distinct question.

    Return the number of incomplete rows, and the line of the first one.
    """
    incomplete = 0
    first_incomplete = None

    def complete_rows() -> Iterator[tuple[bytes, int, str, str]]:
        nonlocal incomplete, first_incomplete
        for line, item, group in rows:
            if "prompt" not in item or "answer" not in item or _is_spreadsheet_total(item):
                incomplete += 1
                first_incomplete = first_incomplete or line
                continue
            question = plain(item["prompt"])
            split_key = f"group {plain(group)}" if group else question
            position = int.from_bytes(_hash(split_key)[:_POSITION_BYTES])
            content_hash = _hash(f"item {question} {item.get('row')}")
            yield content_hash, position, plain(item["answer"]), json.dumps(item, ensure_ascii=False)

    db.execute("CREATE TABLE file_rows (content_hash, position, answer, item)")
    db.executemany("INSERT INTO file_rows VALUES (?, ?, ?, ?)", complete_rows())
    # MIN chooses among the copies of a question, so that the order of the rows does not affect the result.
    db.execute(
        "CREATE TABLE items AS SELECT MIN(position) AS position, MIN(item) AS item, COUNT(*) AS copies,"
        " MIN(answer) = MAX(answer) AS consistent FROM file_rows GROUP BY content_hash ORDER BY content_hash"
    )
    return incomplete, first_incomplete


def _is_spreadsheet_total(item: Item) -> bool:
    label = item["prompt"].lower().rstrip(":")
    return label in ("total", "grand total", "sum") and bool(as_number(item["answer"]))


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def _position_ranges(db: sqlite3.Connection) -> dict[str, range]:
    """Return the range of positions that belongs to each split.

    Fixed ranges keep each row in its split as the file grows. With few questions or groups they could leave a split
    almost empty, so then the boundaries are chosen by rank.
    """
    sql = "SELECT DISTINCT position FROM items WHERE consistent LIMIT ?"
    positions = sorted(position for (position,) in db.execute(sql, (_MIN_POSITIONS_FOR_FIXED_RANGES,)))
    names = (*_EVAL_SPLITS, "train")
    if len(names) <= len(positions) < _MIN_POSITIONS_FOR_FIXED_RANGES:
        per_split = math.ceil(_EVAL_SHARE * len(positions))
        inner_boundaries = [positions[n * per_split] for n in (1, 2, 3)]
    else:
        inner_boundaries = [int(n * _EVAL_SHARE * _POSITION_COUNT) for n in (1, 2, 3)]
    boundaries = [0, *inner_boundaries, _POSITION_COUNT]
    return {name: range(boundaries[index], boundaries[index + 1]) for index, name in enumerate(names)}


def _count_items(db: sqlite3.Connection, positions: range) -> int:
    sql = "SELECT COUNT(*) FROM items WHERE consistent AND position >= ? AND position < ?"
    return int(db.execute(sql, (positions.start, positions.stop)).fetchone()[0])


def _first_items(db: sqlite3.Connection, positions: range, max_items: int) -> Iterator[str]:
    """Yield a split's items as JSON, up to `max_items` and MAX_SPLIT_BYTES."""
    sql = "SELECT item FROM items WHERE consistent AND position >= ? AND position < ? ORDER BY rowid LIMIT ?"
    total_bytes = 0
    for (line,) in db.execute(sql, (positions.start, positions.stop, max_items)):
        total_bytes += len(line.encode()) + 1
        if total_bytes > MAX_SPLIT_BYTES:
            return
        yield line


def _too_few_rows_error(options: ReadOptions, usable: int, incomplete: int) -> ConfigError:
    message = f"{options.file}: {usable} distinct, complete rows do not fill four splits: add more"
    if options.group_by:
        message += f", or more values of {options.group_by}"
    if incomplete:
        message += f". {incomplete} rows have no prompt or no answer"
    return ConfigError(message)
