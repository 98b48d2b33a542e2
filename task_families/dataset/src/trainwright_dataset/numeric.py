"""Converts numeric answers to one spelling, whichever decimal mark and thousands separator a file uses."""

import re
from collections.abc import Iterable
from decimal import Decimal

from trainwright_dataset.rows import RowReader

_MAX_NUMBER_CHARACTERS = 100
_ASCII_EQUIVALENTS = str.maketrans("\u2212\u2019E", "-'e")


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    has_a_digit = rf"(?=[{decimal_mark}]?\d)"
    whole_part = rf"(\d*|[1-9]\d{{0,2}}([{thousands_mark} ']\d{{3}})+)"
    fraction = rf"([{decimal_mark}]\d*)?"
    exponent = r"(e[+-]?\d\d?)?"
    return re.compile(f"[+-]?{has_a_digit}{whole_part}{fraction}{exponent}", re.ASCII)


_PATTERNS_BY_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def normalize_number(text: str, decimal_mark: str) -> str | None:
    """Rewrite a number with a decimal point, and without separators or needless zeros.

    Return None if `text` is not a number when read with this decimal mark.
    """
    text = text.translate(_ASCII_EQUIVALENTS)
    if len(text) > _MAX_NUMBER_CHARACTERS or not _PATTERNS_BY_MARK[decimal_mark].fullmatch(text):
        return None
    without_separators = re.sub(f"[^0-9e+{decimal_mark}-]", "", text)
    digits = f"{Decimal(without_separators.replace(',', '.')):f}"
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits


def infer_decimal_mark(reader: RowReader, answers: Iterable[tuple[int, str]]) -> str:
    """Return the decimal mark that a file uses, given its answers and their line numbers.

    Raises ConfigError if the answers mix the two marks, or if they fit both and the choice changes a value.
    """
    first_answer_by_mark: dict[str, tuple[int, str]] = {}
    first_ambiguous: tuple[int, str] | None = None
    for line, text in answers:
        if "." not in text and "," not in text:
            continue
        possible_marks = [mark for mark in _PATTERNS_BY_MARK if normalize_number(text, mark)]
        if len(possible_marks) == 1:
            first_answer_by_mark.setdefault(possible_marks[0], (line, text))
        # 1.234 counts as ambiguous only in a file with semicolons, which suggest a locale with a decimal comma.
        elif possible_marks and ("," in text or reader.delimiter == ";"):
            first_ambiguous = first_ambiguous or (line, text)

    if len(first_answer_by_mark) == 2:
        (line, text), (later_line, later_text) = first_answer_by_mark.values()
        problem = f"{later_text!r} and {text!r}, on line {line}, have different decimal marks"
        raise reader.error_at(later_line, f"{problem}: use the same mark in every row")
    if first_ambiguous and not first_answer_by_mark:
        line, text = first_ambiguous
        raise reader.error_at(line, f'{text!r} can be read in two ways: set decimal = "." or decimal = ","')
    return next(iter(first_answer_by_mark), ".")
