"""Formats text for a terminal. Models write much of it, so nothing is read as markup or as a control sequence."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable, Sequence

from trainwright.log import redact

# Control characters other than tab and newline, marks that change the direction of text, and lone surrogates.
_UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_TAB_OR_LINE_BREAK = re.compile("[\t\n\u2028\u2029]")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_WIDEST_COLUMN = 50


def printable(value: object) -> str:
    """Return a value as text, with secrets redacted and each control character written as an escape such as \\x1b."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), redact(str(value)))


def print_note(text: str) -> None:
    """Print progress or a warning to standard error, where it cannot get into the command's result."""
    with contextlib.suppress(BrokenPipeError):  # A job must not fail because nobody reads its progress any more.
        print(printable(text), file=sys.stderr, flush=True)


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Return the rows as lines of aligned columns. A header is simply the first row, and None is shown as "-".

    No cell is wrapped or cut, however narrow the terminal is, so that ids and paths can be copied. A very long cell
    pushes the rest of its own row to the right, and does not widen its column.
    """
    # Every job's process imports this module through the public API, and has no use for rich.
    from rich.cells import cell_len

    table = [[_cell_text(cell) for cell in row] for row in rows]
    widths = [
        max((width for width in map(cell_len, column) if width <= _WIDEST_COLUMN), default=0)
        for column in itertools.zip_longest(*table, fillvalue="")
    ]
    lines = (
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False))
        for row in table
    )
    return "\n".join(line.rstrip() for line in lines).rstrip("\n")


def _cell_text(cell: object) -> str:
    if cell is None:
        return "-"
    return _TAB_OR_LINE_BREAK.sub(" ", printable(cell))


def format_number(value: float | None, form: str = ".3f") -> str:
    """Format a number with the format specification `form`, or return "-" for None."""
    return "-" if value is None else format(value, form)


def format_usd(value: float | None) -> str:
    """Format dollars, with four decimals for an amount between 0 and 1. None is shown as "unknown"."""
    if value is None:
        return "unknown"
    return f"${value:.4f}" if 0 < value < 1 else f"${value:.2f}"


def format_duration(seconds: float) -> str:
    """Format a duration as minutes and seconds, such as "3:07", or from one hour on as "1:03:07"."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}:{minutes:02d}:{whole_seconds:02d}"
    return f"{minutes}:{whole_seconds:02d}"


def with_mark(text: str, mark: str, applies: bool) -> str:
    """Return the text followed by a mark in brackets, such as "(simulated)", if the mark applies."""
    return f"{text} ({mark})" if applies else text


def escape_formula(cell: object) -> object:
    """Put a quote before a CSV cell that a spreadsheet would otherwise run as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
