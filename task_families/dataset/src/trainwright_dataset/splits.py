"""Removes repeated items, and assigns each item to a split by a hash of its content.

The hash gives each item a position, and each split is a range of positions. The items are sorted in a temporary
SQLite database on disk, so that only those that are used stay in memory.
"""

import contextlib
import functools
import hashlib
import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trainwright import ConfigError, Item
from trainwright_dataset.answers import AnswerFormat, read_items, survey_answers
from trainwright_dataset.config import MAX_TRAIN_ROWS, ReadOptions
from trainwright_dataset.graders import as_number, plain
from trainwright_dataset.rows import RowReader, content_hash, short_name

DEFAULT_EVAL_ITEMS = 256
MAX_EVAL_ITEMS = 10_000
MAX_SPLIT_BYTES = 256 << 20
MAX_HELD_OUT_PERCENT = 15
"""The most of `file` that the hidden and dev splits take together if there is a test file."""
_VERSION_1_SPLIT_BYTES = 16 << 20
_EVAL_SPLITS = ("hidden", "dev", "test")
_EVAL_SHARE = 0.15
"""The share of the rows that goes to each evaluation split."""
_EVAL_SHARE_WITH_TEST_FILE = 0.05
_MIN_TRAIN_ROWS = 16
_MIN_ROWS_PER_SPLIT = 2
_POSITION_BYTES = 7
_POSITION_COUNT = 1 << (8 * _POSITION_BYTES)
_MIN_POSITIONS_FOR_FIXED_RANGES = 200


@dataclass(frozen=True)
class Splits:
    """A task's train, dev, hidden and test splits, with counts of the rows of `file` that were left out."""

    lines: Mapping[str, list[str]]
    """The items of each split as JSON, up to `train_rows` and the most that can be evaluated."""
    sizes: Mapping[str, int]
    """The number of items in each split before those limits."""
    repeated: int
    """The number of rows that repeat another row."""
    conflicting: int
    """The number of rows whose question appears with different answers."""
    incomplete: int
    """The number of rows that lack a prompt or an answer."""
    first_incomplete: int | None
    """The line number of the first incomplete row."""
    encoding: str
    shared: Mapping[str, int] = field(default_factory=dict)
    """The number of rows that also occur in the test file or the dev file, by the name of its split."""
    notes: tuple[str, ...] = ()
    """Sentences about anything else that was left out of any file."""
    has_official_test: bool = False

    @property
    def max_eval_items(self) -> int:
        """The largest possible `eval_items`. An official test split is always scored whole, so it sets no limit."""
        return min(len(self.lines[name]) for name in _EVAL_SPLITS if name != "test" or not self.has_official_test)


class FileHashes(NamedTuple):
    """The hashes that `file`, `test_file` and `dev_file` had when the task was loaded."""

    train: str
    test: str | None
    dev: str | None


class _StoredFile(NamedTuple):
    reader: RowReader
    incomplete: int
    first_incomplete: int | None


@functools.lru_cache(maxsize=8)
def load_splits(
    options: ReadOptions, answer_format: AnswerFormat, hashes: FileHashes, eval_items: int | None
) -> Splits:
    """Read and split a task's files. `eval_items` is the value that the task file asks for, if it does.

    Raises ConfigError if a file is malformed, has too few or too many rows, or no longer has its hash.
    """
    with contextlib.closing(sqlite3.connect("")) as db:
        files = _store_files(db, options, answer_format, hashes)
        shared = {name: _remove_shared(db, "train", name) for name in files if name != "train"}
        notes = [note for name, file in files.items() for note in _notes_on(file, is_train_file=name == "train")]
        _merge_repeats(db, "train")
        ranges = _position_ranges(db, options, eval_items)
        # With a dev file, the rows whose position would make them dev items are trained on.
        queries = {name: _select(ranges[name]) for name in ranges}
        if options.dev_file:
            queries["train"] = _select(ranges["train"], ranges["dev"])
            queries["dev"] = "FROM dev_items WHERE consistent"
            notes += _prepare_dev_items(db, options)
        if options.test_file:
            queries["test"] = "FROM test_rows"

        sizes = {name: db.execute(f"SELECT COUNT(*) {query}").fetchone()[0] for name, query in queries.items()}
        _check_sizes(sizes, options, files, sum(shared.values()))
        is_version_1 = answer_format.is_version_1
        lines = {name: _read_split(db, name, query, options, is_version_1) for name, query in queries.items()}
        repeated, conflicting = _count_repeats(db, "train")
    reader, incomplete, first_incomplete = files["train"]
    return Splits(
        lines=lines,
        sizes=sizes,
        repeated=repeated,
        conflicting=conflicting,
        incomplete=incomplete,
        first_incomplete=first_incomplete,
        encoding=reader.encoding,
        shared=shared,
        notes=tuple(notes),
        has_official_test=bool(options.test_file),
    )


def _store_files(
    db: sqlite3.Connection, options: ReadOptions, answer_format: AnswerFormat, hashes: FileHashes
) -> dict[str, _StoredFile]:
    """Create the tables `train_rows`, `test_rows` and `dev_rows`, for those files that the task has."""
    files = {}
    train_mark = None
    locations = (options.file, options.test_file, options.dev_file)
    for name, location, sha256 in zip(hashes._fields, locations, hashes, strict=True):
        if not location:
            continue
        if content_hash(location) != sha256:
            raise ConfigError(f"{location} has changed since its task was loaded: restore it, or load the task again")
        # Only the rows of `file` are divided among splits, so the other files need no `group_by` column.
        file_options = options if name == "train" else options.model_copy(update={"group_by": None})
        mark = None
        if options.grader == "numeric":
            mark = options.decimal or survey_answers(location, file_options, sha256).decimal_mark(train_mark)
            train_mark = train_mark or mark
        files[name] = _store_rows(db, name, RowReader(location, file_options), file_options, answer_format, mark)
    return files


def _store_rows(
    db: sqlite3.Connection,
    name: str,
    reader: RowReader,
    options: ReadOptions,
    answer_format: AnswerFormat,
    decimal_mark: str | None,
) -> _StoredFile:
    incomplete = 0
    first_incomplete = None

    def complete_rows() -> Iterator[tuple[bytes, int, str, str]]:
        nonlocal incomplete, first_incomplete
        for line, item, group in read_items(reader, options, answer_format, decimal_mark):
            if "prompt" not in item or "answer" not in item or (answer_format.is_version_1 and _is_total(item)):
                incomplete += 1
                first_incomplete = first_incomplete or line
                continue
            question = _question_of(item)
            split_key = f"group {plain(group)}" if group else question
            position = int.from_bytes(_hash(split_key)[:_POSITION_BYTES])
            answers = "\n".join(sorted(map(plain, [item["answer"], *item.get("other_answers", ())])))
            yield _hash(f"item {question} {item.get('row')}"), position, answers, json.dumps(item, ensure_ascii=False)

    db.execute(f"CREATE TABLE {name}_rows (content_hash, position, answer, item)")
    db.executemany(f"INSERT INTO {name}_rows VALUES (?, ?, ?, ?)", complete_rows())
    return _StoredFile(reader, incomplete, first_incomplete)


def _is_total(item: Item) -> bool:
    """Return whether version 1 of the family took this row for a spreadsheet's total, and left it out."""
    is_number = not set(item["answer"]) - set("0123456789+-\u2212.,eE") and as_number(item["answer"]) not in (None, "0")
    return item["prompt"].lower().rstrip(":") in ("total", "grand total", "sum") and is_number


def _question_of(item: Item) -> str:
    """Return what identifies a question. The same words after another conversation are another question."""
    earlier = [message["content"] for message in item.get("earlier_messages", ())]
    return "\n".join(map(plain, [*earlier, item["prompt"]]))


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def _remove_shared(db: sqlite3.Connection, name: str, other: str) -> int:
    """Delete the rows of one file whose question occurs in another, and return their number."""
    return db.execute(f"DELETE FROM {name}_rows WHERE content_hash IN (SELECT content_hash FROM {other}_rows)").rowcount


def _merge_repeats(db: sqlite3.Connection, name: str) -> None:
    """Create the table `{name}_items`, with one entry for each distinct question, in the order of their hashes."""
    # MIN chooses among the copies of a question, so that the order of the rows does not affect the result.
    db.execute(
        f"CREATE TABLE {name}_items AS SELECT MIN(position) AS position, MIN(item) AS item, COUNT(*) AS copies,"
        f" MIN(answer) = MAX(answer) AS consistent FROM {name}_rows GROUP BY content_hash ORDER BY content_hash"
    )


def _count_repeats(db: sqlite3.Connection, name: str) -> tuple[int, int]:
    """Return the number of repeated rows, and the number of rows that give one question different answers."""
    sql = f"SELECT TOTAL((copies - 1) * consistent), TOTAL(copies * NOT consistent) FROM {name}_items"
    repeated, conflicting = db.execute(sql).fetchone()
    return int(repeated), int(conflicting)


def _prepare_dev_items(db: sqlite3.Connection, options: ReadOptions) -> list[str]:
    """Create the table `dev_items`, and return a sentence for each kind of row that it lacks."""
    in_test = _remove_shared(db, "dev", "test") if options.test_file else 0
    _merge_repeats(db, "dev")
    repeated, conflicting = _count_repeats(db, "dev")
    counts = {
        "rows that also occur in the test file": in_test,
        "repeats": repeated,
        "rows that give one question different answers": conflicting,
    }
    name = short_name(options.dev_file or "")
    return [f"Left out of {name}: {count} {kind}." for kind, count in counts.items() if count]


def _notes_on(file: _StoredFile, is_train_file: bool) -> list[str]:
    name = short_name(file.reader.location)
    notes = [f"Left out of {name}: {note}." for note in file.reader.notes]
    if not is_train_file and file.incomplete:
        rows = f"{file.incomplete} without a prompt or an answer, from line {file.first_incomplete}"
        notes.append(f"Left out of {name}: {rows}.")
    if not is_train_file and file.reader.encoding == "cp1252":
        notes.append(f"{name} was read as Windows-1252.")
    return notes


def _position_ranges(db: sqlite3.Connection, options: ReadOptions, eval_items: int | None) -> dict[str, range]:
    """Return the range of positions that belongs to each split."""
    if options.test_file:
        inner_boundaries = _boundaries_beside_a_test_file(db, options, eval_items or 0)
    else:
        inner_boundaries = _boundaries_of_equal_shares(db)
    boundaries = [0, *inner_boundaries, _POSITION_COUNT]
    return {name: range(*boundaries[index : index + 2]) for index, name in enumerate((*_EVAL_SPLITS, "train"))}


def _boundaries_of_equal_shares(db: sqlite3.Connection) -> list[int]:
    """Return the ends of the hidden, dev and test ranges.

    Fixed ranges keep each row in its split as the file grows. With few questions or groups they could leave a split
    almost empty, so then the boundaries are chosen by rank.
    """
    sql = "SELECT DISTINCT position FROM train_items WHERE consistent LIMIT ?"
    positions = sorted(position for (position,) in db.execute(sql, (_MIN_POSITIONS_FOR_FIXED_RANGES,)))
    if len(_EVAL_SPLITS) < len(positions) < _MIN_POSITIONS_FOR_FIXED_RANGES:
        per_split = math.ceil(_EVAL_SHARE * len(positions))
        return [positions[n * per_split] for n in (1, 2, 3)]
    return [int(n * _EVAL_SHARE * _POSITION_COUNT) for n in (1, 2, 3)]


def _boundaries_beside_a_test_file(db: sqlite3.Connection, options: ReadOptions, eval_items: int) -> list[int]:
    """Return the ends of a small hidden range, a small dev range and an empty test range.

    No group is divided. The ranges exceed MAX_HELD_OUT_PERCENT of the rows only if a group is too large to fit.
    """
    (rows,) = db.execute("SELECT COUNT(*) FROM train_items WHERE consistent").fetchone()
    usual = min(round(_EVAL_SHARE_WITH_TEST_FILE * rows), DEFAULT_EVAL_ITEMS)
    most = MAX_HELD_OUT_PERCENT * rows // (100 if options.dev_file else 200)
    size = min(most, max(_MIN_ROWS_PER_SPLIT, usual, eval_items))

    def end_of_range(start: int) -> int:
        sql = "SELECT position, COUNT(*) FROM train_items WHERE consistent AND position >= ? GROUP BY 1 ORDER BY 1"
        taken = 0
        for position, group_size in db.execute(sql, (start,)):
            if taken >= size or (taken >= _MIN_ROWS_PER_SPLIT and taken + group_size > most):
                return int(position)
            taken += group_size
        return _POSITION_COUNT

    hidden_end = end_of_range(0)
    dev_end = hidden_end if options.dev_file else end_of_range(hidden_end)
    return [hidden_end, dev_end, dev_end]


def _select(*ranges: range) -> str:
    conditions = " OR ".join(f"position >= {positions.start} AND position < {positions.stop}" for positions in ranges)
    return f"FROM train_items WHERE consistent AND ({conditions})"


def _read_split(db: sqlite3.Connection, name: str, query: str, options: ReadOptions, is_version_1: bool) -> list[str]:
    """Return a split's items as JSON. Raises ConfigError if they exceed MAX_SPLIT_BYTES."""
    max_items = MAX_EVAL_ITEMS
    if name == "train":
        # A task with tools uses one more row as its worked example.
        max_items = (options.train_rows or MAX_TRAIN_ROWS) + 1
    elif name == "test" and options.test_file:
        max_items = -1
    lines: list[str] = []
    total_bytes = 0
    for (line,) in db.execute(f"SELECT item {query} ORDER BY rowid LIMIT ?", (max_items,)):
        total_bytes += len(line.encode()) + 1
        if is_version_1 and total_bytes > _VERSION_1_SPLIT_BYTES:
            break
        if total_bytes > MAX_SPLIT_BYTES:
            advice = f"set train_rows = {len(lines) - 1} or less" if name == "train" else "use fewer rows"
            problem = f"the {name} split is larger than the limit of {MAX_SPLIT_BYTES >> 20} MiB"
            raise ConfigError(f"{options.file}: {problem}: {advice}")
        lines.append(line)
    return lines


def _check_sizes(sizes: Mapping[str, int], options: ReadOptions, files: Mapping[str, _StoredFile], shared: int) -> None:
    for name, file in files.items():
        if name != "train" and sizes[name] < _MIN_ROWS_PER_SPLIT:
            rows = "have a prompt and an answer" if name == "test" else "are complete and not in the test file"
            problem = f"{sizes[name]} of its rows {rows}, and the {name} split needs {_MIN_ROWS_PER_SPLIT}"
            raise ConfigError(f"{file.reader.location}: {problem}: add more, or leave out {name}_file")
    if sizes["train"] > MAX_TRAIN_ROWS and not options.train_rows:
        problem = f"it has {sizes['train']:,} train rows, and the limit is {MAX_TRAIN_ROWS:,}"
        raise ConfigError(f"{options.file}: {problem}: set train_rows to train on a sample")
    if sizes["train"] >= _MIN_TRAIN_ROWS and min(sizes.values()) >= _MIN_ROWS_PER_SPLIT:
        return
    own_sizes = [size for name, size in sizes.items() if name == "train" or name not in files]
    count = {4: "four", 3: "three", 2: "two"}[len(own_sizes)]
    message = f"{options.file}: {sum(own_sizes)} distinct, complete rows do not fill {count} splits: add more"
    if options.group_by:
        message += f", or more values of {options.group_by}"
    if files["train"].incomplete:
        message += f". {files['train'].incomplete} rows have no prompt or no answer"
    if shared:
        message += f". {shared} rows were left out because they also occur in the test file or the dev file"
    raise ConfigError(message)
