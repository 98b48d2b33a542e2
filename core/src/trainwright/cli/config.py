"""`trainwright config show`."""

import json

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_table
from trainwright.effective_settings import effective_settings
from trainwright.inputs.tables import flatten


@click.group()
def config() -> None:
    """Show the settings that are in force."""


@config.command()
@shared_options
@click.pass_obj
def show(context: CommandContext) -> None:
    """Show every setting, and where its value came from."""
    settings = context.settings()
    listing = []
    rows: list[tuple[str | None, ...]] = [("key", "value", "source")]
    for key, value in flatten(effective_settings(settings, context.registry)):
        dotted_key, source = ".".join(key), settings.source(key)
        listing.append({"key": dotted_key, "value": value, "source": source})
        rows.append((dotted_key, None if value is None else json.dumps(value, ensure_ascii=False), source))
    context.emit(listing, format_table(rows))
