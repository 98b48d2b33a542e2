"""Commands that write something for use without Trainwright."""

from pathlib import Path

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.plugin_group import GroupWithPlugins
from trainwright.engine import Engine


@click.group(cls=GroupWithPlugins)
def export() -> None:
    """Write something for use without Trainwright."""


@export.command("job")
@click.argument("id")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@shared_options
@click.pass_obj
def export_job(call: CommandContext, id: str, folder: Path) -> None:
    """An episode's job, as a verifiers package and an rl.toml."""

    async def work(engine: Engine) -> None:
        engine.export_job(id, folder)

    call.run(work)
    call.emit({"path": str(folder.resolve())}, f"Wrote {folder}. {folder / 'README.md'} says how to run it.")


@export.command("agent")
@click.argument("checkpoint")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@shared_options
@click.pass_obj
def export_agent(call: CommandContext, checkpoint: str, folder: Path) -> None:
    """A trained agent, as a PEFT adapter with a model card.

    CHECKPOINT is RUN:STEP, or RUN or "latest" for a run's last step.
    """
    call.run(lambda engine: engine.export_agent(engine.checkpoint(checkpoint), folder))
    call.emit({"path": str(folder.resolve())}, f"Wrote {folder}. {folder / 'README.md'} says how to serve it.")
