"""A file's rows, without repeats and split by their content. They are sorted on disk, so memory stays bounded."""

import contextlib
import functools
import hashlib
import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from trainwright import ConfigError, Item
from trainwright_dataset.config import Reading
from trainwright_dataset.graders import as_number, plain
from trainwright_dataset.numerals import decimal_mark, spelled
from trainwright_dataset.rows import Rows

MOST_EVAL_ITEMS = 10_000
MOST_BYTES_A_SPLIT = 16 << 20
_SCORED = ("hidden", "dev", "test")
_SHARE = 0.15
"""Of the rows, for each split that is scored."""
_FEWEST_TRAINED = 16
_PLACES = 2**56


@dataclass(frozen=True)
class Stock:
    lines: Mapping[str, list[str]]
    """The first items of each split, as JSON."""
    sizes: Mapping[str, int]
    repeated: int
    conflicting: int
    incomplete: int
    first_incomplete: int | None
    encoding: str


def file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def items_of(rows: Rows, reading: Reading) -> Iterator[tuple[int, Item, str]]:
    """Each row's line, item and group. An item lacks what its row has left empty."""
    mark: str | None = reading.decimal
    choices = {plain(choice): choice for choice in reading.choices}
    if reading.grader == "numeric" and not mark:
        mark = decimal_mark(rows, ((line, row[reading.answer]) for line, row in rows))
    for line, row in rows:
        parts = [
            f"{name}: {row[name]}" if len(reading.prompt) > 1 else row[name] for name in reading.prompt if row[name]
        ]
        answer: str | None = row[reading.answer]
        if answer and reading.grader == "numeric" and not (answer := spelled(answer, mark or ".")):
            raise rows.fault(line, f'{row[reading.answer][:40]!r} is not a plain number, as grader = "numeric" needs')
        if answer and choices and not (answer := choices.get(plain(answer))):
            raise rows.fault(line, f"{row[reading.answer][:40]!r} is none of the choices")
        item: Item = {key: value for key, value in (("prompt", "\n".join(parts)), ("answer", answer)) if value}
        if reading.keep:
            item["row"] = {name: row[name] for name in reading.keep}
        yield line, item, row.get(reading.group_by or "", "")


@functools.lru_cache(maxsize=8)
def stock_of(reading: Reading, sha256: str) -> Stock:
    path = Path(reading.file)
    rows = Rows(path, reading, [*reading.prompt, reading.answer, *reading.keep, *filter(None, [reading.group_by])])
    incomplete, first_incomplete = 0, None

    def entries() -> Iterator[tuple[bytes, int, str, str]]:
        nonlocal incomplete, first_incomplete
        for line, item, group in items_of(rows, reading):
            if "prompt" not in item or "answer" not in item or _is_a_total(item):
                incomplete, first_incomplete = incomplete + 1, first_incomplete or line
                continue
            question = plain(item["prompt"])
            place = int.from_bytes(_hash(f"group {plain(group)}" if group else question)[:7])
            content = _hash(f"item {question} {item.get('row')}")
            yield content, place, plain(item["answer"]), json.dumps(item, ensure_ascii=False)

    with contextlib.closing(sqlite3.connect("")) as db:
        db.execute("CREATE TABLE given (content, place, answer, item)")
        db.executemany("INSERT INTO given VALUES (?, ?, ?, ?)", entries())
        # MIN, so that the order of the rows decides nothing.
        db.execute(
            "CREATE TABLE kept AS SELECT MIN(place) AS place, MIN(item) AS item, COUNT(*) AS copies,"
            " MIN(answer) = MAX(answer) AS agreed FROM given GROUP BY content ORDER BY content"
        )
        if file_hash(path) != sha256:
            raise ConfigError(f"{path} has changed since its task was loaded")
        ranges = _ranges(db)
        sizes = _sizes(db, ranges)
        if sizes["train"] < _FEWEST_TRAINED or min(sizes.values()) < 2:
            rest = f", or more values of {reading.group_by}" * bool(reading.group_by)
            rest += f". {incomplete} rows have no prompt or no answer" * bool(incomplete)
            raise ConfigError(
                f"{path}: {sum(sizes.values())} different, whole rows do not fill four splits: add more{rest}"
            )
        most = dict.fromkeys(_SCORED, MOST_EVAL_ITEMS) | {"train": reading.train_rows + 1}
        lines = {name: list(_first(db, ranges[name], most[name])) for name in ranges}
        sql = "SELECT TOTAL((copies - 1) * agreed), TOTAL(copies * NOT agreed) FROM kept"
        repeated, conflicting = map(int, db.execute(sql).fetchone())
    return Stock(lines, sizes, repeated, conflicting, incomplete, first_incomplete, rows.encoding)


def _is_a_total(item: Item) -> bool:
    """A spreadsheet's last row, which is no question."""
    return item["prompt"].lower().rstrip(":") in ("total", "grand total", "sum") and bool(as_number(item["answer"]))


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def _ranges(db: sqlite3.Connection) -> dict[str, tuple[int, int]]:
    """Fixed ranges keep each row in its split as the file grows. Few rows or groups are dealt out by rank instead."""

    def between(cuts: list[int]) -> dict[str, tuple[int, int]]:
        return dict(zip((*_SCORED, "train"), zip([0, *cuts], [*cuts, _PLACES], strict=True), strict=True))

    places = [row[0] for row in db.execute("SELECT DISTINCT place FROM kept WHERE agreed LIMIT 200")]
    if 4 <= len(places) < 200:
        return between([sorted(places)[n * math.ceil(_SHARE * len(places))] for n in (1, 2, 3)])
    return between([int(n * _SHARE * _PLACES) for n in (1, 2, 3)])


def _sizes(db: sqlite3.Connection, ranges: Mapping[str, tuple[int, int]]) -> dict[str, int]:
    sql = "SELECT COUNT(*) FROM kept WHERE agreed AND place >= ? AND place < ?"
    return {name: db.execute(sql, bounds).fetchone()[0] for name, bounds in ranges.items()}


def _first(db: sqlite3.Connection, bounds: tuple[int, int], most: int) -> Iterator[str]:
    size, sql = 0, "SELECT item FROM kept WHERE agreed AND place >= ? AND place < ? ORDER BY rowid LIMIT ?"
    for (line,) in db.execute(sql, (*bounds, most)):
        if (size := size + len(line.encode()) + 1) > MOST_BYTES_A_SPLIT:
            return
        yield line
