"""The options that every command takes, before or after its name, and what they set up."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, TypeVar

from trainwright.archive import Archive
from trainwright.cli.progress import ProgressLines
from trainwright.cli.terminal import inert, print_note
from trainwright.config.layers import Assignment, merge_layers, read_layers
from trainwright.config.schema import Settings
from trainwright.engine import Engine
from trainwright.inputs.tables import flatten
from trainwright.log import LOGGER
from trainwright.outer.checkpoints import Checkpoint, find_checkpoint
from trainwright.registry import Registry
from trainwright.store.home import DATABASE, Home

_T = TypeVar("_T")
_Command = TypeVar("_Command", bound=Callable[..., Any])
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        super().__init__("interrupted; finished work is saved")
        self.exit_code = 128 + number


@dataclass
class CommandContext:
    output: TextIO
    config: Path | None = None
    overrides: list[str] = field(default_factory=list)
    flags: list[Assignment] = field(default_factory=list)
    as_json: bool = False
    debug: bool = False
    unsafe_no_sandbox: bool = False

    @functools.cached_property
    def registry(self) -> Registry:
        return Registry()

    def settings(self, *, run: str | None = None, defaults: Mapping[str, Any] | None = None) -> Settings:
        """Return the settings that the files, the environment and the flags give.

        Keys that these leave out come from `defaults`, by dotted key, and then from the stored settings of `run`.
        """
        beneath: list[Assignment] = []
        if run:
            with Archive(self.settings().home) as archive:
                beneath += [(key, value, run) for key, value in flatten(archive.run(run)["settings"])]
        beneath += [(tuple(key.split(".")), value, "default") for key, value in (defaults or {}).items()]
        return merge_layers([beneath, *read_layers(self.config, self.overrides), self.flags])

    def find_checkpoint(self, name: str) -> Checkpoint | None:
        """Return the checkpoint of this name, or None if there is no home. Raises TrainwrightError if none matches."""
        with self.existing_home() as home:
            return find_checkpoint(home.runs, name) if home else None

    @contextlib.contextmanager
    def existing_home(self) -> Iterator[Home | None]:
        """For commands that only look, and so must not make a home."""
        path = self.settings().home.expanduser()
        with contextlib.closing(Home(path)) if (path / DATABASE).exists() else contextlib.nullcontext() as home:
            yield home

    def run(
        self, work: Callable[[Engine], Awaitable[_T]], settings: Settings | None = None, *, many: bool = False
    ) -> _T:
        """Run work on an engine. A signal cancels it, which stops its jobs."""
        settings = settings or self.settings()
        engine = Engine(
            settings,
            registry=self.registry,
            on_progress=ProgressLines(labelled=many),
            unsafe_no_sandbox=self.unsafe_no_sandbox,
        )
        received: list[int] = []

        async def main() -> _T:
            async with engine:
                task = asyncio.ensure_future(work(engine))
                for number in _SIGNALS:
                    if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # As under nohup.
                        asyncio.get_running_loop().add_signal_handler(number, interrupt, task, number)
                return await task

        def interrupt(task: asyncio.Future[_T], number: int) -> None:
            received.append(number)
            if len(received) == 1:
                task.cancel()
            elif len(received) > 2:
                os._exit(128 + number)

        try:
            with _logging_to(settings.home.expanduser(), debug=self.debug):
                return asyncio.run(main())
        except asyncio.CancelledError:
            raise Interrupted(received[0] if received else signal.SIGINT) from None

    def emit(self, value: Any, text: str) -> None:
        """Print a command's one result."""
        print(json.dumps(value, indent=2) if self.as_json else inert(text), file=self.output, flush=True)


class _LogLines(logging.Handler):
    """Writes JSON lines into a home once there is one, and shows warnings."""

    def __init__(self, home: Path, *, debug: bool) -> None:
        super().__init__()
        self._file, self._debug = home / "trainwright.log", debug

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        if self._debug:
            print_note(line)
        elif record.levelno == logging.WARNING:
            event = json.loads(line)
            print_note(": ".join(str(event[key]) for key in ("event", "cause") if key in event))


@contextlib.contextmanager
def _logging_to(home: Path, *, debug: bool) -> Iterator[None]:
    logger, handler = logging.getLogger(LOGGER), _LogLines(home, debug=debug)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
