"""Streams a file or a data set as rows that have a prompt and answers, whatever its format."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainwright import ConfigError, open_text
from trainwright_dataset import chat, hub
from trainwright_dataset.arrow_source import ArrowSource
from trainwright_dataset.columns import (
    CHAT_COLUMNS,
    MISSING,
    SYSTEM_COLUMN,
    Columns,
    describe_missing_column,
    find_field,
)
from trainwright_dataset.config import ReadOptions
from trainwright_dataset.csv_source import CsvSource
from trainwright_dataset.json_source import JsonSource
from trainwright_dataset.locations import content_hash, locate_files, short_name
from trainwright_dataset.source import Record, RecordSource
from trainwright_dataset.values import as_text

__all__ = ["Row", "RowReader", "content_hash", "locate_files", "short_name"]

MAX_TEXT_FILE_BYTES = 2 << 30
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".gz", ".zip")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r"\s*(\{|\[\s*(\{|$))")
_DOS_END_OF_FILE = "\x1a"


class Row(NamedTuple):
    line: int
    """The row's line in a CSV or JSON Lines file. In other formats it is the row's number, counted from 1."""
    cells: dict[str, str]
    """The text of each column, under the name that the task gave it."""
    answers: tuple[str, ...] = ()
    """Every right answer."""
    earlier: tuple[dict[str, str], ...] = ()
    """The messages that come before the prompt, if the row is a conversation."""


class RowReader:
    """Iterates over the rows of a file or a data set, and raises ConfigError with a position if one is malformed.

    Column names match whatever their case and spacing. Without `needs_answers`, the answer's column may be missing.
    `encoding` and `delimiter` are set once iteration has started, and `notes` once it has ended.
    """

    def __init__(self, location: str, options: ReadOptions, *, needs_answers: bool = True) -> None:
        self.location = location
        self.encoding = ""
        self._options = options
        self._needs_answers = needs_answers
        self._columns = Columns(options, needs_answers)
        self._source: RecordSource = ArrowSource(location, self._columns)

    @property
    def delimiter(self) -> str:
        return self._source.delimiter

    @property
    def notes(self) -> list[str]:
        """A phrase for each kind of thing that was left out."""
        unit = "line" if self._source.has_line_numbers else "row"
        notes = []
        for description, (first, *others) in self._source.left_out.items():
            where = f"in {len(others) + 1} rows, from {unit} {first}" if others else f"on {unit} {first}"
            notes.append(f"{description}, {where}")
        return notes

    def error_at(self, line: int, message: str) -> ConfigError:
        """Return an error that names the file and the line or the row."""
        return self._source.error_at(line, message)

    def __iter__(self) -> Iterator[Row]:
        first: tuple[int, Record] | None = None
        has_rows = False
        never_found = list(self._columns.required)
        with self._open() as self._source:
            for position, record in self._source:
                first = first or (position, record)
                if result := self._try_to_read(position, record):
                    row, missing = result
                    never_found = [name for name in never_found if name in missing]
                    has_rows = True
                    yield row
        if first and not has_rows:
            raise ConfigError(f"{self.location}: no row can be used. Left out: {'; '.join(self.notes)}")
        if first and never_found:
            raise self.error_at(first[0], describe_missing_column(never_found[0], first[1]))

    @contextlib.contextmanager
    def _open(self) -> Iterator[RecordSource]:
        path = Path(self.location)
        suffix = path.suffix.lower()
        if suffix in _PARQUET_SUFFIXES or hub.parse_location(self.location):
            yield ArrowSource(self.location, self._columns)
            return
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise ConfigError(f"{path}: this format cannot be read: save it as CSV, TSV, JSON or Parquet first")
        if path.is_file() and path.stat().st_size > MAX_TEXT_FILE_BYTES:
            problem = f"it is larger than the limit of {MAX_TEXT_FILE_BYTES >> 30} GiB for a text file"
            raise ConfigError(f"{path}: {problem}: save it as Parquet, or use fewer rows")
        with open_text(path, self._options.encoding) as file:
            self.encoding = file.encoding
            lines = (line.rstrip(_DOS_END_OF_FILE) for line in file)
            first_lines = []
            for line in lines:
                first_lines.append(line)
                if line.strip():
                    break
            else:
                raise ConfigError(f"{path}: it is empty")
            if suffix in _JSON_SUFFIXES or _JSON_START.match(first_lines[-1]):
                yield JsonSource(self.location, itertools.chain(first_lines, lines), self._is_row)
            else:
                yield CsvSource(self.location, itertools.chain(first_lines, lines), self._columns, self._options)

    def _is_row(self, record: Record) -> bool:
        fields = {name: find_field(record, name) for name in self._columns.names}
        return fields[self._options.prompt[0]] is not MISSING or self._find_turns(record, fields) is not None

    def _try_to_read(self, position: int, record: Record) -> tuple[Row, list[str]] | None:
        try:
            return self._read_row(position, record)
        except chat.UnsupportedConversation as error:
            self._source.leave_out(position, f"a conversation with {error}")
            return None
        except UnicodeError:
            raise self.error_at(position, "a value is not valid Unicode: correct its bytes or \\u escapes") from None
        except RecursionError:
            raise self.error_at(position, "a value is nested too deeply") from None

    def _read_row(self, position: int, record: Record) -> tuple[Row, list[str]]:
        """Return a record's row, and the names of the columns that it lacks."""
        fields = {name: find_field(record, name) for name in self._columns.names}
        earlier: tuple[chat.Message, ...] = ()
        if turns := self._find_turns(record, fields):
            prompt, answer = self._options.prompt[0], self._options.answer
            may_answer = answer == prompt or (fields[answer] in (MISSING, None) and self._columns.chat_may_answer)
            exchange = self._read_exchange(position, record, turns, may_answer)
            earlier = exchange.earlier
            fields[prompt] = exchange.prompt
            answers = self._read_answers(exchange.reply if may_answer else fields[answer])
            if may_answer and answer != prompt:
                fields[answer] = exchange.reply
        else:
            answers = self._read_answers(fields[self._options.answer])
        cells = {name: "" if value is MISSING else as_text(value) for name, value in fields.items()}
        return Row(position, cells, answers, earlier), [name for name, value in fields.items() if value is MISSING]

    def _find_turns(self, record: Record, fields: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Return the conversation that supplies a record's prompt, if there is one."""
        if len(self._options.prompt) > 1:
            return None
        prompt = fields[self._options.prompt[0]]
        # Text stays text if its row has an answer, even if the text happens to be a conversation in JSON.
        if isinstance(prompt, str) and fields[self._options.answer] not in (MISSING, prompt):
            return None
        if turns := chat.as_turns(prompt):
            return turns
        # An evaluation's transcript has messages too, but its replies are the model's and not the right answers.
        is_transcript = find_field(record, "item.prompt") is not MISSING
        if not self._columns.looks_for_chat or is_transcript:
            return None
        return next(filter(None, (chat.as_turns(find_field(record, name)) for name in CHAT_COLUMNS)), None)

    def _read_exchange(
        self, position: int, record: Record, turns: list[dict[str, Any]], may_answer: bool
    ) -> chat.Exchange:
        system_prompt = find_field(record, SYSTEM_COLUMN)
        messages = chat.read_messages(turns, as_text(system_prompt) if isinstance(system_prompt, str) else "")
        if may_answer and self._needs_answers:
            answered = chat.without_unanswered_turns(messages)
            if len(answered) < len(messages):
                self._source.leave_out(position, "a last turn of the user that has no reply")
            messages = answered
        exchange = chat.last_exchange(messages)
        if exchange.reply and not may_answer:
            self._source.leave_out(position, f"the assistant's last turn, which {self._options.answer!r} replaces")
        return exchange

    def _read_answers(self, value: Any) -> tuple[str, ...]:
        if value is MISSING:
            return ()
        values = [value]
        if isinstance(value, list):
            turns = chat.as_turns(value)
            if turns and any(turn.get("role") == "assistant" or turn.get("from") == "gpt" for turn in turns):
                values = [chat.last_exchange(chat.read_messages(turns)).reply]
            elif self._options.grader != "json" and not any(isinstance(part, dict | list) for part in value):
                values = value
        return tuple(dict.fromkeys(filter(None, map(as_text, values))))
