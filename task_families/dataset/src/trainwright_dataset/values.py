"""Turns the value of a cell or a field into text. Nothing is converted on the way, so 007 stays 007."""

import json
import math
import unicodedata
from typing import Any

_INVISIBLE_CHARACTERS = str.maketrans("\u00a0\u202f", "  ", "\ufeff\u200b")
"""This table turns no-break spaces into plain spaces, and removes zero-width characters."""


class Number(str):
    """A number in the spelling that its file gave it."""


NUMBERS_AS_WRITTEN: dict[str, Any] = {"parse_int": Number, "parse_float": Number, "parse_constant": lambda _: None}
"""The options that make a JSON decoder keep the spelling of numbers, and read NaN as null."""


def clean(text: str) -> str:
    """Remove the differences that a reader cannot see."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE_CHARACTERS)
    return text.strip()


def as_text(value: Any) -> str:
    """Return a value as text. A list or an object becomes JSON. Raises UnicodeError if the value is not text."""
    if value is None:
        return ""
    if isinstance(value, bytes):
        text = value.decode()
    elif isinstance(value, dict | list | bool):
        text = _as_json(value)
    else:
        text = str(value)
    # A JSON escape can produce half of a surrogate pair, which this call refuses.
    text.encode()
    return clean(text)


def float_as_written(text: str) -> Number | None:
    """Return a stored float without the ".0" that a whole number gains in a column of floats. NaN gives None."""
    return Number(text.removesuffix(".0")) if math.isfinite(float(text)) else None


def parse_embedded_json(value: Any) -> Any:
    """Return the list or the object that a text cell holds as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value, **NUMBERS_AS_WRITTEN)
        except (ValueError, RecursionError):
            return value
    return value


def _as_json(value: Any) -> str:
    if isinstance(value, Number):
        return value
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(child)}" for key, child in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=as_text)
