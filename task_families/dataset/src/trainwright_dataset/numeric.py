"""Converts numeric answers to one spelling, whichever decimal mark and thousands separator a file uses."""

import re
from collections.abc import Iterable
from decimal import Decimal

from trainwright_dataset.graders import SCALES
from trainwright_dataset.rows import RowReader

_MAX_NUMBER_CHARACTERS = 100
_ASCII_EQUIVALENTS = str.maketrans("\u2212\u2013\u2019", "--'")
_QUANTITY = re.compile(
    r"(?P<sign>[+-]?)([$€£¥₹] ?)?(?P<inner_sign>[+-]?)(?P<digits>[.,]?\d([\d.,/ ']*\d)?\.?([eE][+-]?\d+)?)"
    r"( ?(?P<suffix>[%$€£¥₹])| ?(?P<unit>(°|[^\W\d_])[^\d]*))?"
)
_FRACTION = re.compile(r"[+-]?(\d+ )?\d+/[1-9]\d*", re.ASCII)


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    has_a_digit = rf"(?=[{decimal_mark}]?\d)"
    whole_part = rf"(\d*|[1-9]\d{{0,2}}([{thousands_mark} ']\d{{3}})+)"
    fraction = rf"([{decimal_mark}]\d*)?"
    exponent = r"(e[+-]?\d\d?)?"
    return re.compile(f"[+-]?{has_a_digit}{whole_part}{fraction}{exponent}", re.ASCII)


_PATTERNS_BY_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def normalize_number(text: str, decimal_mark: str) -> str | None:
    """Rewrite a number with a decimal point, and without separators, needless zeros, a currency or a unit.

    A fraction stays a fraction, and a percentage keeps its sign. Return None if `text` is not a number when read with
    this decimal mark.
    """
    parts = _QUANTITY.fullmatch(text.translate(_ASCII_EQUIVALENTS)) if len(text) <= _MAX_NUMBER_CHARACTERS else None
    if not parts or (parts["sign"] and parts["inner_sign"]):
        return None
    number = f"{parts['sign']}{parts['inner_sign']}{parts['digits']}"
    if _FRACTION.fullmatch(number):
        normalized: str | None = number.removeprefix("+")
    else:
        normalized = _normalize_decimal(number.lower(), decimal_mark)
    if normalized and parts["suffix"] == "%":
        return f"{normalized}%"
    if normalized and parts["unit"] and (scale := SCALES.get(parts["unit"].split()[0].lower())):
        return None if "/" in normalized else _normalize_decimal(f"{Decimal(normalized) * scale:f}", ".")
    return normalized


def is_surely_a_number(text: str) -> bool:
    """Return whether an answer is a number, and neither a code such as 007 nor a number followed by words."""
    parts = _QUANTITY.fullmatch(text.translate(_ASCII_EQUIVALENTS)) if len(text) <= _MAX_NUMBER_CHARACTERS else None
    if not parts or parts["unit"] or re.match(r"0\d", parts["digits"]):
        return False
    return any(normalize_number(text, mark) for mark in _PATTERNS_BY_MARK)


def _normalize_decimal(text: str, decimal_mark: str) -> str | None:
    if not _PATTERNS_BY_MARK[decimal_mark].fullmatch(text):
        return None
    without_separators = re.sub(f"[^0-9e+{decimal_mark}-]", "", text)
    digits = f"{Decimal(without_separators.replace(',', '.')):f}"
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits


def infer_decimal_mark(reader: RowReader, answers: Iterable[tuple[int, str]], default: str | None = None) -> str:
    """Return the decimal mark that a file uses, given its answers and their line numbers.

    Raises ConfigError if the answers mix the two marks, or if they fit both, the choice changes a value, and there is
    no `default`.
    """
    first_answer_by_mark: dict[str, tuple[int, str]] = {}
    first_ambiguous: tuple[int, str] | None = None
    for line, text in answers:
        if "." not in text and "," not in text:
            continue
        possible_marks = [mark for mark in _PATTERNS_BY_MARK if normalize_number(text, mark)]
        if len(possible_marks) == 2 and re.match(r"[+-]?[$£¥₹]", text):
            possible_marks = ["."] if "," in text else possible_marks  # $1,200 is never 1.2 dollars.
        if len(possible_marks) == 1:
            first_answer_by_mark.setdefault(possible_marks[0], (line, text))
        # 1.234 counts as ambiguous only in a file with semicolons, which suggest a locale with a decimal comma.
        elif possible_marks and ("," in text or reader.delimiter == ";"):
            first_ambiguous = first_ambiguous or (line, text)

    if len(first_answer_by_mark) == 2:
        (line, text), (later_line, later_text) = first_answer_by_mark.values()
        problem = f"{later_text!r} and {text!r}, on line {line}, have different decimal marks"
        raise reader.error_at(later_line, f"{problem}: use the same mark in every row")
    if first_ambiguous and not first_answer_by_mark and not default:
        line, text = first_ambiguous
        raise reader.error_at(line, f'{text!r} can be read in two ways: set decimal = "." or decimal = ","')
    return next(iter(first_answer_by_mark), default or ".")
