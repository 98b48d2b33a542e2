"""Finds the line on which a key is set in a TOML file. The TOML parser does not report positions."""

import re
from collections import Counter
from collections.abc import Iterator

from trainwright.inputs.tables import Key

_HEADER = re.compile(r"\s*(\[+)([^\[\]]+)\]")


def line_of(dotted_key: str, text: str) -> int | None:
    """Return the line that sets a key, or else the header of the closest table around it.

    The tables of an array are numbered from 1, so `stage.2.steps` is a key of the second `[[stage]]`.
    """
    wanted = _split(dotted_key)
    best_line, longest_match = None, 0
    for number, key in _keys_by_line(text):
        shared = min(len(key), len(wanted))
        if key[:shared] == wanted[:shared] and shared > longest_match:
            best_line, longest_match = number, shared
    return best_line


def _keys_by_line(text: str) -> Iterator[tuple[int, Key]]:
    table: Key = ()
    array_lengths: Counter[str] = Counter()
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            first, *rest = _split(header[2])
            if header[1] == "[[" and not rest:
                array_lengths[first] += 1
            table = (first, str(array_lengths[first]), *rest) if array_lengths[first] else (first, *rest)
            yield number, table
        elif "=" in line:
            yield number, table + _split(line.partition("=")[0])


def _split(dotted_key: str) -> Key:
    return tuple(part.strip(" \t\"'") for part in dotted_key.split("."))
