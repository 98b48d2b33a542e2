"""The `export model` command."""

from pathlib import Path

import click

from trainwright import Engine
from trainwright.commands import CommandContext, shared_options
from trainwright_improve.export import export_model


@click.command("export model")
@click.argument("id")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--merged", is_flag=True, help="Write all the weights, so that the folder needs no base model.")
@shared_options
@click.pass_obj
def command(context: CommandContext, id: str, folder: Path, merged: bool) -> None:
    """Write an episode's trained model into a new folder.

    The folder also holds the model's prompt and tools, so that `predict` can answer questions with it.
    """

    async def work(engine: Engine) -> None:
        export_model(engine, id, folder, merged=merged)

    context.run(work)
    context.emit({"path": str(folder.resolve())}, f"Wrote {folder}.")
    context.suggest("ask the model a question", "predict", str(folder), "Your question")
