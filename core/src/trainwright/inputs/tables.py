"""The base of every config model, and its errors in plain words."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from trainwright.errors import ConfigError

Key = tuple[str, ...]
_T = TypeVar("_T", bound=BaseModel)


class Table(BaseModel):
    """A frozen table of settings that refuses unknown keys."""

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
    def _a_flag_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        if any(isinstance(part, bool) for part in (value.values() if isinstance(value, dict) else [value])):
            kinds = set(_leaves(cls.model_fields[info.field_name or ""].annotation))
            if kinds & {int, float} and bool not in kinds:
                raise ValueError("should be a number")
        return value


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint to follow 'unknown ...': the closest known name, or all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(word[:100].lower(), names, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return f"known: {', '.join(names[:20])}{', …' * (len(names) > 20)}" if names else "there are none"


def complaints(model: type[BaseModel], error: ValidationError, also: Iterable[str] = ()) -> Iterator[tuple[Key, str]]:
    """Each fault's key, and what is wrong with it."""
    for found in error.errors():
        key = tuple(map(str, found["loc"]))
        message = found["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if found["type"] == "extra_forbidden":
            yield key, f"unknown key; {nearest(key[-1], [*_fields(model, key[:-1]), *also])}"
        elif found["type"] == "missing":
            yield key, "is required"
        elif found["type"] in ("model_type", "dict_type"):
            yield key, f"should be a table, not {repr(found['input'])[:60]}"
        elif found["type"] == "tuple_type":
            yield key, f"should be a list, not {repr(found['input'])[:60]}"
        elif isinstance(found["input"], dict) or message.endswith("."):
            yield key, message
        else:
            yield key, f"{message}, not {repr(found['input'])[:60]}"


def validate(
    model: type[_T], table: Mapping[str, Any], source: Callable[[Key], str], prefix: Key = (), also: Iterable[str] = ()
) -> _T:
    """Build a model, or raise a ConfigError that names each bad key and where it came from.

    `also` names the keys of the same table that another model reads.
    """
    try:
        return model.model_validate(table)
    except ValidationError as error:
        lines = [
            ": ".join(filter(None, (source(prefix + key), ".".join(prefix + key), message)))
            for key, message in complaints(model, error, also)
        ]
        raise ConfigError("\n".join(lines)) from None


def flatten(table: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _leaves(annotation: Any) -> Iterator[Any]:
    if not get_args(annotation):
        yield annotation
    for part in get_args(annotation):
        yield from _leaves(part)


def _fields(model: type[BaseModel], key: Key) -> Iterable[str]:
    for name in key:
        if name in model.model_fields:
            kinds = _leaves(model.model_fields[name].annotation)
            model = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), model)
    return model.model_fields
