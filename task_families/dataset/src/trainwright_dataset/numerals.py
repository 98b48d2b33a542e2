"""Numeric answers in one spelling, whichever way a file writes them."""

import re
from collections.abc import Iterable
from decimal import Decimal

from trainwright_dataset.rows import Rows

_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?(e[+-]?\d\d?)?", re.A
    )
    for mark, other in (".,", ",.")
}
_LOOK_ALIKES = str.maketrans("\u2212\u2019E", "-'e")


def spelled(text: str, mark: str) -> str | None:
    """With a point, and no other marks or needless zeros. None if it is no number under this decimal mark."""
    if len(text) > 100 or not _SPELLINGS[mark].fullmatch(text := text.translate(_LOOK_ALIKES)):
        return None
    digits = f"{Decimal(re.sub(f'[^0-9e+{mark}-]', '', text).replace(',', '.')):f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


def decimal_mark(rows: Rows, answers: Iterable[tuple[int, str]]) -> str:
    """The one that the file's answers allow. Where they allow both and it matters, the user must say."""
    only: dict[str, tuple[int, str]] = {}
    unclear: tuple[int, str] | None = None
    for line, text in answers:
        if "." in text or "," in text:
            marks = [mark for mark in _SPELLINGS if spelled(text, mark)]
            if len(marks) == 1:
                only.setdefault(marks[0], (line, text))
            elif marks and ("," in text or rows.delimiter == ";"):
                unclear = unclear or (line, text)
    if len(only) == 2:
        (line, text), (other_line, other) = only.values()
        raise rows.fault(other_line, f"{other!r} and {text!r}, on line {line}, have different decimal marks")
    if unclear and not only:
        raise rows.fault(unclear[0], f'{unclear[1]!r} can be read in two ways: set decimal = "." or decimal = ","')
    return next(iter(only), ".")
