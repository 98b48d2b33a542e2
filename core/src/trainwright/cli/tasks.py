"""`trainwright tasks`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_table


@click.command()
@shared_options
@click.pass_obj
def tasks(context: CommandContext) -> None:
    """List the task families and their levels."""
    listing = []
    rows = [("task", "models", "")]
    for entry in context.registry.entries("task_family"):
        family = entry.plugin
        listing.append({"family": family.name, "levels": list(family.levels), "held_out": family.held_out})
        for level_name, level in family.levels.items():
            models = ", ".join(model.name for model in level.models)
            rows.append((f"{family.name}:{level_name}", models, "held out" if family.held_out else ""))
    context.emit(listing, format_table(rows))
    if listing:
        context.suggest("play an episode of the first task", "run", "--task", rows[1][0])
