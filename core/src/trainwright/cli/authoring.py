"""The command for plugin authors."""

import shlex
from pathlib import Path

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.scaffolds import KINDS, scaffold

_SPELLINGS = {"task_family": "family", "outer": "outer_trainer"}


class _Kind(click.Choice[str]):
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        name = value.replace("-", "_")
        return super().convert(_SPELLINGS.get(name, name), param, ctx)


@click.command()
@click.argument("kind", type=_Kind(list(KINDS)))
@click.argument("name")
@shared_options
@click.pass_obj
def new(call: CommandContext, kind: str, name: str) -> None:
    """Write a plugin's package, with a passing test."""
    folder = scaffold(kind, name, Path(), call.registry)
    path = shlex.quote(f"./{folder}")
    call.emit(
        {"path": str(folder.resolve())}, f"Wrote {folder}. Next:\n  pip install -e {path} pytest\n  pytest {path}"
    )
