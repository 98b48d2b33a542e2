"""Sends a command's log to trainwright.log in the home, and shows its warnings in the terminal."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from trainwright.cli.terminal import print_note
from trainwright.log import LOGGER


@contextlib.contextmanager
def logging_to(home: Path, *, debug: bool) -> Iterator[None]:
    """Log to the home inside the `with` block. With `debug`, log more, and also print every line."""
    logger = logging.getLogger(LOGGER)
    handler = _LogFileHandler(home / "trainwright.log", debug=debug)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _LogFileHandler(logging.Handler):
    def __init__(self, path: Path, *, debug: bool) -> None:
        super().__init__()
        self._path = path
        self._debug = debug

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        # The home may not exist yet, and logging must not create it.
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        if self._debug:
            print_note(line)
        elif record.levelno == logging.WARNING:
            event = json.loads(line)
            print_note(": ".join(str(event[key]) for key in ("event", "cause") if key in event))
