"""Printing. Nothing is read as markup or as a control sequence, since much of it was written by a model."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from trainwright.log import redact

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redact(str(text)))


def print_note(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned rows. No cell is wrapped or cut, so ids and paths can be copied."""
    cells = [[" ".join(inert("-" if cell is None else cell).split("\n")) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )


def format_number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def format_usd(value: float | None) -> str:
    return "unknown" if value is None else f"${value:.4f}" if 0 < value < 1 else f"${value:.2f}"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"


def no_formula(cell: object) -> object:
    """For CSV, which a spreadsheet may open."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
