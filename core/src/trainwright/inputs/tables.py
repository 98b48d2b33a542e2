"""The base class of every config model, and the translation of its validation errors into plain words."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from trainwright.errors import ConfigError

Key = tuple[str, ...]
"""The path of a setting, such as ("budget", "total_usd")."""

_T = TypeVar("_T", bound=BaseModel)
_MOST_NAMES_LISTED = 20


class Table(BaseModel):
    """An immutable table of settings. It refuses unknown keys, infinite numbers, and true or false as a number."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        parts = value.values() if isinstance(value, dict) else [value]
        if any(isinstance(part, bool) for part in parts):
            allowed = set(_leaf_types(cls.model_fields[info.field_name or ""].annotation))
            if allowed & {int, float} and bool not in allowed:
                raise ValueError("should be a number")
        return value


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the hint that follows "unknown ...": the most similar known name, or else a list of the known names."""
    names = sorted(known)
    if not names:
        return "there are none"
    if similar := difflib.get_close_matches(word[:100].lower(), names, n=1):
        return f"did you mean {similar[0]}?"
    if len(names) > _MOST_NAMES_LISTED:
        names = [*names[:_MOST_NAMES_LISTED], "…"]
    return f"known: {', '.join(names)}"


def describe_errors(
    model: type[BaseModel], error: ValidationError, other_keys: Iterable[str] = ()
) -> Iterator[tuple[Key, str]]:
    """Yield the key of each invalid value, and a message that says what is wrong with it."""
    for details in error.errors():
        key = tuple(map(str, details["loc"]))
        message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
        given = repr(details["input"])[:60]
        if details["type"] == "extra_forbidden":
            yield key, f"unknown key; {suggestion(key[-1], [*_field_names(model, key[:-1]), *other_keys])}"
        elif details["type"] == "missing":
            yield key, "is required"
        elif details["type"] in ("model_type", "dict_type"):
            yield key, f"should be a table, not {given}"
        elif details["type"] == "tuple_type":
            yield key, f"should be a list, not {given}"
        elif isinstance(details["input"], dict) or message.endswith("."):
            yield key, message
        else:
            yield key, f"{message}, not {given}"


def validate(
    model: type[_T],
    table: Mapping[str, Any],
    source: Callable[[Key], str],
    prefix: Key = (),
    other_keys: Iterable[str] = (),
) -> _T:
    """Build a model from a table, or raise a ConfigError that names each invalid key and where it came from.

    `source` gives the file or flag that set a key, and `prefix` is the table's own key. `other_keys` are keys of the
    same table that another model reads. They are offered as suggestions for a misspelt key.
    """
    try:
        return model.model_validate(table)
    except ValidationError as error:
        lines = []
        for key, message in describe_errors(model, error, other_keys):
            parts = (source(prefix + key), ".".join(prefix + key), message)
            lines.append(": ".join(part for part in parts if part))
        raise ConfigError("\n".join(lines)) from None


def flatten(table: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield each value of a nested table with its key. An empty table counts as a value."""
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _leaf_types(annotation: Any) -> Iterator[Any]:
    if not get_args(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from _leaf_types(argument)


def _field_names(model: type[BaseModel], key: Key) -> Iterable[str]:
    """Return the keys of the table that is nested in `model` at `key`."""
    for name in key:
        if name in model.model_fields:
            types = _leaf_types(model.model_fields[name].annotation)
            model = next((kind for kind in types if isinstance(kind, type) and issubclass(kind, BaseModel)), model)
    return model.model_fields
