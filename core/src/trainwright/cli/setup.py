"""`trainwright setup`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_table
from trainwright.engine import Engine


@click.command()
@shared_options
@click.pass_obj
def setup(context: CommandContext) -> None:
    """Install and check what jobs need on this machine.

    This command is optional, because the first job does the same if it has not been done.
    """
    results = Engine(context.settings(), registry=context.registry).set_up()
    context.emit(results, format_table(results.items()))
    context.suggest("play one episode with these settings", "run")
