"""`trainwright init`."""

from pathlib import Path

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import folder_argument, shared_options, task_options
from trainwright.engine import Engine
from trainwright.episodes.workspace import INSTRUCTIONS


@click.command()
@folder_argument
@task_options
@click.option("--starter", is_flag=True, help="Write a working job instead of a skeleton.")
@shared_options
@click.pass_obj
def init(context: CommandContext, folder: Path, starter: bool) -> None:
    """Create a workspace, which is a folder that holds a job.

    You or a coding agent can then edit the job. The workspace's INSTRUCTIONS.md describes the task and its limits.
    """

    async def write_workspace(engine: Engine) -> None:
        engine.init(engine.task(), folder, starter=starter)

    context.run(write_workspace)
    context.emit({"path": str(folder.resolve())}, f"Wrote {folder}. Start with {folder / INSTRUCTIONS}.")
    context.suggest("check the job after you have edited it", "validate", str(folder))
