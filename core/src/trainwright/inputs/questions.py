"""A file of questions: one on each line, as plain text or as JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainwright.errors import ConfigError
from trainwright.inputs.text import open_text


def read_questions(path: Path) -> Iterator[dict[str, Any]]:
    """A .jsonl file holds items, or an evaluation's transcripts, which have theirs under "item"."""
    as_json = path.suffix.lower() == ".jsonl"
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _item(line, f"{path}:{number}") if as_json else {"prompt": line.strip()}


def _item(line: str, place: str) -> dict[str, Any]:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place}: not valid JSON: {error}") from None
    match found:
        case {"item": {"prompt": str()} as item} | ({"prompt": str()} as item):
            return dict(item)
    raise ConfigError(f'{place}: each line must be an object with a "prompt"')
