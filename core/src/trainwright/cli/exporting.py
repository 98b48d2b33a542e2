"""Commands that write something for use without Trainwright."""

import shlex
from pathlib import Path

import click

from trainwright import tuning
from trainwright.cli.invocation import Invocation, shared_options
from trainwright.engine import Engine


@click.group()
def export() -> None:
    """Write something for use without Trainwright."""


@export.command("job")
@click.argument("id")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@shared_options
@click.pass_obj
def export_job(call: Invocation, id: str, folder: Path) -> None:
    """An episode's job, as a verifiers package and an rl.toml."""

    async def work(engine: Engine) -> None:
        engine.export_job(id, folder)

    call.drive(work)
    call.emit({"path": str(folder.resolve())}, f"Wrote {folder}. {folder / 'README.md'} says how to run it.")


@export.command("agent")
@click.argument("checkpoint")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@shared_options
@click.pass_obj
def export_agent(call: Invocation, checkpoint: str, folder: Path) -> None:
    """A trained agent, as a PEFT adapter with a model card.

    CHECKPOINT is RUN:STEP, or RUN or "latest" for a run's last step.
    """
    call.drive(lambda engine: engine.export_agent(engine.checkpoint(checkpoint), folder))
    call.emit({"path": str(folder.resolve())}, f"Wrote {folder}. {folder / 'README.md'} says how to serve it.")


@export.command("model")
@click.argument("id")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--merged", is_flag=True, help="All the weights, so that it needs no base model.")
@shared_options
@click.pass_obj
def export_model(call: Invocation, id: str, folder: Path, merged: bool) -> None:
    """An episode's trained model, with its prompt, dialect and tools."""

    async def work(engine: Engine) -> None:
        tuning.export_model(engine, id, folder, merged=merged)

    call.drive(work)
    hint = f'trainwright predict {shlex.quote(str(folder))} "Your question"'
    call.emit({"path": str(folder.resolve())}, f"Wrote {folder}. Try: {hint}")
