"""The object that every command is given. It loads the settings, runs the engine and prints the result."""

import asyncio
import contextlib
import functools
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, TypeVar

from trainwright.archive import Archive
from trainwright.cli.interruption import describe_what_was_kept
from trainwright.cli.log_file import logging_to
from trainwright.cli.next_step import command_line
from trainwright.cli.progress import ProgressPrinter
from trainwright.cli.terminal import print_note, printable
from trainwright.config.layers import Assignment, dropped_weights_warning, merge_layers, read_layers
from trainwright.config.schema import Settings
from trainwright.engine import Engine
from trainwright.episodes.origin import ORIGIN_FILE, read_origin
from trainwright.inputs.tables import flatten
from trainwright.outer.checkpoints import Checkpoint, find_checkpoint
from trainwright.registry import Registry
from trainwright.store.home import Home

_T = TypeVar("_T")
_SIGNALS_TO_EXIT_AT_ONCE = 3


class Interrupted(Exception):
    """Raised when a signal has stopped a command's work."""

    def __init__(self, signal_number: int, kept: str) -> None:
        super().__init__(f"interrupted. {kept}")
        self.exit_code = 128 + signal_number


@dataclass
class SharedOptions:
    """The values of the options that commands share. They are filled in while the command line is parsed."""

    config_file: Path | None = None
    overrides: list[str] = field(default_factory=list)
    """The text of each `--set`."""
    flags: list[Assignment] = field(default_factory=list)
    """The settings that flags such as `--task` gave."""
    as_json: bool = False
    debug: bool = False
    unsafe_no_sandbox: bool = False


class CommandContext:
    """Gives a command its settings, an engine and a way to print its result. A command gets it from `click.pass_obj`.

    For example:

        @click.command()
        @shared_options
        @click.pass_obj
        def best(context: CommandContext) -> None:
            baselines = context.run(lambda engine: engine.baselines(engine.task()))
            score = max(baseline.mean for baseline in baselines)
            context.emit({"score": score}, f"The best untrained model scores {score:.3f}.")
    """

    def __init__(self, _options: SharedOptions, _output: TextIO) -> None:
        self._options = _options
        self._output = _output
        self._reward_warning: str | None = None

    @property
    def as_json(self) -> bool:
        """Whether `--json` was given."""
        return self._options.as_json

    @functools.cached_property
    def registry(self) -> Registry:
        """The installed plugins, which are loaded on first use. Raises TrainwrightError if one fails to load."""
        return Registry()

    def settings(self, *, run: str | None = None, defaults: Mapping[str, Any] | None = None) -> Settings:
        """Return the settings that the files, the environment and the flags give.

        Keys that these leave out come from `defaults`, by dotted key, and then from the stored settings of `run`.
        Raises ConfigError for an invalid setting, and TrainwrightError if the home has no such run.
        """
        fallbacks: list[Assignment] = []
        if run:
            with Archive(self.settings().home) as archive:
                fallbacks += [(key, value, run) for key, value in flatten(archive.run(run)["settings"])]
        if defaults:
            fallbacks += [(tuple(key.split(".")), value, "default") for key, value in defaults.items()]
        return self._merge([fallbacks, *self._layers(), self._options.flags])

    def _layers(self) -> list[list[Assignment]]:
        return read_layers(self._options.config_file, self._options.overrides)

    def _merge(self, layers: list[list[Assignment]]) -> Settings:
        settings = merge_layers(layers)
        self._reward_warning = dropped_weights_warning(layers, settings)
        return settings

    def find_checkpoint(self, name: str) -> Checkpoint | None:
        """Return the checkpoint of this name, or None if there is no home. Raises TrainwrightError if none matches."""
        with existing_home(self.settings()) as home:
            return find_checkpoint(home.runs, name) if home else None

    def run(
        self, work: Callable[[Engine], Awaitable[_T]], settings: Settings | None = None, *, many: bool = False
    ) -> _T:
        """Call `work` with an engine, wait for it, and return its result. Progress is shown on standard error.

        The engine has the given `settings`, or by default those of `settings()`. Set `many` if the work plays several
        episodes at once, so that each line of progress names its episode.

        Ctrl-C, SIGTERM or SIGHUP cancels the work and stops its jobs. This method then raises an exception, which the
        command should let through, because it sets the exit code.
        """
        settings = settings or self.settings()
        if self._reward_warning:
            print_note(f"warning: {self._reward_warning}")
            self._reward_warning = None
        engine = Engine(settings, registry=self.registry, unsafe_no_sandbox=self._options.unsafe_no_sandbox)
        engine.on_progress = printer = _progress_display(engine, many_episodes=many)
        received_signals: list[int] = []

        async def run_work() -> _T:
            async with engine:
                future = asyncio.ensure_future(work(engine))
                _cancel_on_signals(future, received_signals)
                return await future

        try:
            with logging_to(settings.home.expanduser(), debug=self._options.debug), contextlib.closing(printer):
                return asyncio.run(run_work())
        except asyncio.CancelledError:
            with existing_home(settings) as home:
                kept = describe_what_was_kept(home, printer.episode_ids) if home else "Nothing had been stored"
            raise Interrupted(received_signals[0] if received_signals else signal.SIGINT, kept) from None

    def emit(self, value: Any, text: str) -> None:
        """Print the command's result: `value` as JSON if `--json` was given, and otherwise `text`.

        Call this once, because `--json` promises a single JSON value. Control characters in `text` are escaped.
        """
        print(json.dumps(value, indent=2) if self.as_json else printable(text), file=self._output, flush=True)

    def suggest(self, purpose: str, *words: str) -> None:
        """Say what to do next, as in `suggest("list the episodes", "runs")`. Call this after `emit`.

        The suggestion goes to standard error, and repeats any of the user's options that its command takes, such as
        `--home`. Nothing is printed with `--json`, or if the suggested command is not installed.
        """
        if self.as_json:
            return
        options = self._options
        given: list[tuple[str, object]] = [("--config", options.config_file)] if options.config_file else []
        given += [(flag, value) for _, value, flag in options.flags if not isinstance(value, list)]
        given += [("--set", override) for override in options.overrides]
        if line := command_line(words, given):
            print_note(f"To {purpose}, run: {line}")


class CliContext(CommandContext):
    """The context as the core's own command line sees it. What this class adds is not part of the public API."""

    def __init__(self, options: SharedOptions, output: TextIO) -> None:
        super().__init__(options, output)
        self.options = options
        self.output = output

    def settings_for_workspace(self, folder: Path) -> Settings:
        """Return the settings, in which the task that the workspace remembers comes before the config file's."""
        origin = read_origin(folder)
        remembered = origin.settings(folder) if origin else {}
        layer: list[Assignment] = [((key,), value, str(folder / ORIGIN_FILE)) for key, value in remembered.items()]
        config_file, *others = self._layers()
        if any(key == ("task",) for assignments in (*others, self.options.flags) for key, _, _ in assignments):
            layer = []
        return self._merge([config_file, layer, *others, self.options.flags])


@contextlib.contextmanager
def existing_home(settings: Settings) -> Iterator[Home | None]:
    """Open the home, or yield None if there is none. A command that only reads must not create a home."""
    if not Home.exists(settings.home):
        yield None
        return
    with contextlib.closing(Home(settings.home.expanduser())) as home:
        yield home


def _progress_display(engine: Engine, *, many_episodes: bool) -> ProgressPrinter:
    """Return bars if standard error is a terminal that can redraw them, and otherwise a printer of lines."""
    if not sys.stderr.isatty():
        return ProgressPrinter(many_episodes=many_episodes)
    # Every job's process imports this module through the public API, and has no use for rich.
    from rich.console import Console

    from trainwright.cli.progress_bars import ProgressBars

    def has_ended(id: str) -> bool:
        episode = engine.home.episodes.get(id)
        return episode is None or episode.status != "unfinished"

    console = Console(file=sys.stderr, soft_wrap=True)
    if not console.is_interactive:
        return ProgressPrinter(many_episodes=many_episodes)
    return ProgressBars(console, has_ended, many_episodes=many_episodes)


def _cancel_on_signals(future: asyncio.Future[Any], received: list[int]) -> None:
    """Cancel `future` on the first signal, and exit without cleaning up on the third. `received` lists the signals."""

    def on_signal(number: int) -> None:
        received.append(number)
        if len(received) == 1:
            future.cancel()
        elif len(received) >= _SIGNALS_TO_EXIT_AT_ONCE:
            os._exit(128 + number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup, a hangup must stay ignored.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
