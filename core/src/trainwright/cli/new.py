"""`trainwright new`."""

import shlex
from pathlib import Path

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.scaffolds import KINDS, scaffold

_KIND_ALIASES = {"task_family": "family", "outer": "outer_trainer"}


class _KindChoice(click.Choice[str]):
    """Also accepts a kind's alias, and hyphens in place of underscores."""

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        kind = value.replace("-", "_")
        return super().convert(_KIND_ALIASES.get(kind, kind), param, ctx)


@click.command()
@click.argument("kind", type=_KindChoice(list(KINDS)))
@click.argument("name")
@shared_options
@click.pass_obj
def new(context: CommandContext, kind: str, name: str) -> None:
    """Create the package of a new plugin, with a passing test.

    The first argument is the kind of plugin, and NAME is the name by which settings will select it.
    """
    folder = scaffold(kind, name, Path(), context.registry)
    quoted = shlex.quote(f"./{folder}")
    text = f"Wrote {folder}. Next:\n  pip install -e {quoted} pytest\n  pytest {quoted}"
    context.emit({"path": str(folder.resolve())}, text)
