"""The commands `view` and `report`.

Every Trainwright command imports this module, so the web server's libraries are imported only when they are needed.
"""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from trainwright import Archive, Home, Settings, TrainwrightError, with_settings

_DEFAULT_PORT = 8765
_LOOPBACK = "127.0.0.1"

Emit = Callable[[Any, str], None]
"""Prints a command's result: the first argument with `--json`, and otherwise the second."""


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The port to listen on.  [default: {_DEFAULT_PORT}, or a free port if that one is taken]",
)
@with_settings
def view(settings: Settings, emit: Emit, port: int | None) -> None:
    """Show runs, episodes and models in a browser.

    This command prints an address to open, and serves the home there until you press Ctrl-C. The pages update while
    a run is training. If nothing has run yet, the viewer waits for the first result.

    Only this machine can reach the viewer. It has no login, and it shows the hidden items.
    """
    from trainwright_viewer.server import home_option, serve

    home = settings.home.expanduser().resolve()
    advice = ""
    if not _has_records(home):
        advice = (
            "\nNothing has run there yet, so the viewer is waiting."
            f" To play a first episode, run this in another terminal: trainwright run{home_option(home)}"
        )
    with _listen(port) as listener:
        url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/"
        emit({"url": url}, f"Serving {home} at {url} until Ctrl-C.{advice}")
        with contextlib.suppress(KeyboardInterrupt):
            serve(home, listener)


def _has_records(home: Path) -> bool:
    """Return whether the home has a run or an episode. Raises TrainwrightError if waiting for one would not help."""
    if home.is_file():
        raise TrainwrightError(f"{home} is a file, so it cannot be a home. Choose a folder with --home")
    if not Home.exists(home):
        return False
    with Archive(home) as archive:
        return bool(archive.episodes(limit=1) or archive.runs())


def _listen(port: int | None) -> socket.socket:
    """Listen on `port`. If it is None, try the default port and then any free port."""
    try:
        return socket.create_server((_LOOPBACK, _DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return socket.create_server((_LOOPBACK, 0))
        raise TrainwrightError(f"cannot use port {port}: {error.strerror}. Choose another with --port") from None


@click.command()
@click.argument("id")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write.  [default: ID.html]",
)
@with_settings
def report(settings: Settings, emit: Emit, id: str, output: Path | None) -> None:
    """Write a run or an episode as one HTML file that works offline.

    ID is the id of a run or an episode, or a unique part of one. "latest" means the newest run, or the newest episode
    if the home has no run. For an episode that `improve` played, the report opens at the result.

    The file holds the hidden items, so publishing it makes them public.
    """
    from trainwright_viewer.offline_report import write_report

    with Archive(settings.home) as archive:
        path, left_out = write_report(archive, id, output)
    message = f"Wrote {path}."
    if left_out:
        message += (
            f" The pages or transcripts of {left_out} episodes did not fit."
            " Run `trainwright report EPISODE_ID` for each episode that you need."
        )
    emit({"path": str(path.resolve()), "left_out": left_out}, message)
