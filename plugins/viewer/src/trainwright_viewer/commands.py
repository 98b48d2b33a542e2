"""The commands `view` and `report`.

Every Trainwright command imports this module, so the web server's libraries are imported only when they are needed.
"""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from trainwright import Archive, Settings, TrainwrightError, with_settings

_DEFAULT_PORT = 8765
_LOOPBACK = "127.0.0.1"

Emit = Callable[[Any, str], None]
"""Prints a command's result: the first argument with `--json`, and otherwise the second."""


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help=f"[default: {_DEFAULT_PORT}, or a free port if it is taken]"
)
@with_settings
def view(settings: Settings, emit: Emit, port: int | None) -> None:
    """Browse this home's runs and episodes, with live updates."""
    from trainwright_viewer.server import serve

    with Archive(settings.home) as archive, _listen(port) as listener:
        url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/"
        emit({"url": url}, f"Serving {archive.path} at {url} until Ctrl-C.")
        with contextlib.suppress(KeyboardInterrupt):
            serve(archive.path, listener)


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
    "-o", "--output", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help="[default: ID.html]"
)
@with_settings
def report(settings: Settings, emit: Emit, id: str, output: Path | None) -> None:
    """Write a run or an episode as one HTML file that works offline."""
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
