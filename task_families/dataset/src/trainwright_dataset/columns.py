"""Finds the columns that a task names, including fields that are nested in objects and lists."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from trainwright_dataset.config import ReadOptions
from trainwright_dataset.values import clean, parse_embedded_json

MISSING: Any = object()
"""What `find_field` returns for a field that does not exist. A field that is null gives None."""

CHAT_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMN = "system"
_DEFAULTS = ReadOptions(file="unused")
_INDEX = re.compile(r"-?\d{1,9}")


class Columns:
    """The names of the columns to read. The `required` ones must exist, unless a conversation stands in for them."""

    def __init__(self, options: ReadOptions, needs_answers: bool) -> None:
        self.required = [*options.prompt, *options.keep]
        if needs_answers:
            self.required += [options.answer, *filter(None, [options.group_by])]
        self.names = list(dict.fromkeys([*self.required, options.answer]))
        self.looks_for_chat = options.prompt == _DEFAULTS.prompt
        """Whether a column such as `messages` may supply the prompt, because the task names no other column."""
        self.chat_may_answer = options.answer == _DEFAULTS.answer
        self._prompt = options.prompt
        self.answer = options.answer

    def is_needed(self, column: str) -> bool:
        """Return whether a top-level column may have to be read."""
        names = [*self.names, *CHAT_COLUMNS, SYSTEM_COLUMN]
        return any(column_key(column) in _first_steps(name) for name in names)

    def absent_from(self, header: Iterable[str]) -> list[str]:
        """Return the required names that a table with this header cannot supply."""
        keys = set(map(column_key, header))
        absent = [name for name in self.required if keys.isdisjoint(_first_steps(name))]
        if self.looks_for_chat and not keys.isdisjoint(CHAT_COLUMNS):
            supplied = [*self._prompt, self.answer] if self.chat_may_answer else self._prompt
            return [name for name in absent if name not in supplied]
        return absent


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalize a column name, so that case, spaces, underscores and hyphens do not matter."""
    return re.sub(r"[\s_-]+", " ", clean(name)).casefold()


def find_field(value: Any, name: str) -> Any:
    """Return the field that a name or a dotted path such as `answers[0].text` selects, or else MISSING.

    A key that itself contains a dot is preferred to a nested field. A name that is applied to a list selects that
    field of every element.
    """
    for step, rest in _ways_to_divide(name):
        child = _child(value, step)
        if child is not MISSING and rest:
            child = find_field(parse_embedded_json(child), rest)
        if child is not MISSING:
            return child
    return MISSING


def describe_missing_column(name: str, present: Mapping[str, Any]) -> str:
    """Say that a column is missing, which columns and nested fields a row has instead, and how to name them."""
    paths = []
    for column, value in present.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, dict) and first:
            paths += [f"{column}.{key}" for key in first]
        else:
            paths.append(column)
    listing = ", ".join(repr(path[:40]) for path in paths[:20]) or "an empty row"
    if len(paths) > 20:
        listing += f" and {len(paths) - 20} more"
    advice = "Name the columns with improve's --prompt and --answer, or with prompt and answer in a task file"
    return f"there is no column {name!r}, only {listing}. {advice}"


@functools.lru_cache(maxsize=256)
def _ways_to_divide(name: str) -> tuple[tuple[str, str], ...]:
    """Return each way to divide a path into its first step and the rest, with the longest first step first."""
    steps = re.sub(r"\[(-?\d+)\]", r".\1", name).split(".")
    divided = [(".".join(steps[:count]), ".".join(steps[count:])) for count in range(len(steps) - 1, 0, -1)]
    return ((name, ""), *((step, rest) for step, rest in divided if step and rest))


def _first_steps(name: str) -> list[str]:
    return [column_key(step) for step, _ in _ways_to_divide(name)]


def _child(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        if step in value:
            return value[step]
        key = column_key(step)
        return next((child for name, child in value.items() if column_key(str(name)) == key), MISSING)
    if not isinstance(value, list):
        return MISSING
    if _INDEX.fullmatch(step):
        return value[int(step)] if -len(value) <= int(step) < len(value) else MISSING
    children = [_child(element, step) for element in value if isinstance(element, dict)]
    return [child for child in children if child is not MISSING] or MISSING
