"""`trainwright export job` and `trainwright export agent`."""

from pathlib import Path

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import folder_argument, shared_options
from trainwright.cli.plugin_group import GroupWithPlugins
from trainwright.engine import Engine


@click.group(cls=GroupWithPlugins)
def export() -> None:
    """Export a result for use without Trainwright."""


@export.command("job")
@click.argument("id")
@folder_argument
@shared_options
@click.pass_obj
def export_job(context: CommandContext, id: str, folder: Path) -> None:
    """Write an episode's job as a verifiers package and an rl.toml.

    prime-rl can then train the job without Trainwright. This command needs the package trainwright-prime-rl.
    """

    async def write_job(engine: Engine) -> None:
        engine.export_job(id, folder)

    context.run(write_job)
    context.emit({"path": str(folder.resolve())}, f"Wrote {folder}. {folder / 'README.md'} says how to run it.")


@export.command("agent")
@click.argument("checkpoint")
@folder_argument
@shared_options
@click.pass_obj
def export_agent(context: CommandContext, checkpoint: str, folder: Path) -> None:
    """Write a trained agent as a PEFT adapter with a model card.

    CHECKPOINT is RUN:STEP, or else RUN or "latest" for a run's last step.
    """
    context.run(lambda engine: engine.export_agent(engine.checkpoint(checkpoint), folder))
    context.emit({"path": str(folder.resolve())}, f"Wrote {folder}. {folder / 'README.md'} says how to serve it.")
