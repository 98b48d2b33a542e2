"""The commands `view` and `report`, which show Trainwright's runs in a browser."""

from collections.abc import Callable

import click

from trainwright import hookimpl
from trainwright_viewer.commands import Emit, report, view

__all__ = ["Emit", "report", "view"]


@hookimpl
def register_commands(register: Callable[[click.Command], None]) -> None:
    register(view)
    register(report)
