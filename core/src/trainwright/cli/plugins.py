"""`trainwright plugins`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_table

_COLUMNS = ("kind", "name", "distribution", "version")


@click.command()
@shared_options
@click.pass_obj
def plugins(context: CommandContext) -> None:
    """List the installed plugins."""
    rows = [(entry.kind, entry.name, entry.distribution, entry.version) for entry in context.registry.entries()]
    listing = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
    context.emit(listing, format_table([_COLUMNS, *rows]))
