"""Commands `view` and `report`. The server's libraries are imported only when one runs."""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from trainwright import Archive, Settings, TrainwrightError, hookimpl, with_settings

_USUAL_PORT = 8765
_LOOPBACK = "127.0.0.1"

Emit = Callable[[Any, str], None]


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help=f"[default: {_USUAL_PORT}, or any that is free]")
@with_settings
def view(settings: Settings, emit: Emit, port: int | None) -> None:
    """Look at this home in a browser, also while it runs."""
    from trainwright_viewer.server import serve

    with Archive(settings.home) as archive, _listen(port) as listener:
        url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/"
        emit({"url": url}, f"Serving {archive.path} at {url} until Ctrl-C.")
        with contextlib.suppress(KeyboardInterrupt):
            serve(archive.path, listener)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return socket.create_server((_LOOPBACK, 0))
        raise TrainwrightError(f"cannot use port {port}: {error.strerror}") from None


@click.command()
@click.argument("id")
@click.option(
    "-o", "--output", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help="[default: ID.html]"
)
@with_settings
def report(settings: Settings, emit: Emit, id: str, output: Path | None) -> None:
    """Write a run or an episode as one HTML file that works offline."""
    from trainwright_viewer.offline import write_report

    with Archive(settings.home) as archive:
        path, left_out = write_report(archive, id, output)
    lack = f" It has no room for {left_out} episodes' own pages or transcripts: report those one by one."
    emit({"path": str(path.resolve()), "left_out": left_out}, f"Wrote {path}.{lack * bool(left_out)}")


@hookimpl
def register_commands(register: Callable[[click.Command], None]) -> None:
    register(view)
    register(report)
