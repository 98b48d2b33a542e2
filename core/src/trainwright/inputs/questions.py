"""Reads a file that has one question on each line, as plain text or as JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainwright.errors import ConfigError
from trainwright.inputs.text import open_text
from trainwright.json_lines import parse_json_lines


def read_questions(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each question as an item.

    A .jsonl file may hold items, or an evaluation's transcripts, each of which has its item under "item".
    """
    with open_text(path) as file:
        if path.suffix.lower() != ".jsonl":
            yield from ({"prompt": line.strip()} for line in file if line.strip())
            return
        for number, record in parse_json_lines(file, path):
            match record:
                case {"item": {"prompt": str()} as item} | ({"prompt": str()} as item):
                    yield dict(item)
                case _:
                    raise ConfigError(f'{path}:{number}: each line must be an object with a "prompt"')
