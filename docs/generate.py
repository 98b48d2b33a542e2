"""Fills in the parts of docs/reference that come from the code. Run it after changing a command or a setting.

A generated part starts with a comment that says what it holds, and ends with `<!-- end -->`:

    <!-- commands -->                             every command, from its `--help` text
    <!-- keys MODULE:CLASS [-KEY ...] -->         the fields that a pydantic model declares, without the listed keys
    <!-- meanings MODULE:CLASS [-KEY ...] -->     the same, without their defaults
"""

import ast
import inspect
import io
import itertools
import json
import pkgutil
import re
import textwrap
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from trainwright.cli.context import CliContext, SharedOptions
from trainwright.cli.main import cli

PAGES = sorted(Path(__file__).parent.glob("reference/*.md"))
GENERATED = re.compile(r"^<!-- (commands|keys|meanings)(.*?) -->\n.*?^<!-- end -->", re.DOTALL | re.MULTILINE)


def regenerated(page: str) -> str:
    """Return a page's text with its generated parts brought up to date."""

    def part(match: re.Match[str]) -> str:
        kind, arguments = match[1], match[2].split()
        lines = _commands() if kind == "commands" else _keys(*arguments, with_defaults=kind == "keys")
        return "\n".join([f"<!-- {kind}{match[2]} -->", "", *lines, "<!-- end -->"])

    return GENERATED.sub(part, page)


def _keys(name: str, *left_out: str, with_defaults: bool) -> Iterator[str]:
    model: type[BaseModel] = pkgutil.resolve_name(name)
    docstrings = _field_docstrings(model)
    rows = [["Key", "Default", "Meaning"]]
    for key in inspect.get_annotations(model):
        if key not in model.model_fields or f"-{key}" in left_out:
            continue
        if key not in docstrings:
            raise ValueError(f"{name}: the field {key} needs a docstring, which becomes its line in the reference")
        field, meaning = model.model_fields[key], docstrings[key]
        if typing.get_origin(field.annotation) is typing.Literal:
            *others, last = (f"`{choice}`" for choice in typing.get_args(field.annotation))
            meaning += f" Choose {', '.join(others)} or {last}."
        explains_its_default = re.search("By default|The default", meaning)
        rows.append([f"`{key}`", "" if explains_its_default else _default(field), meaning])
    return _table(rows if with_defaults else [[key, meaning] for key, _, meaning in rows])


def _field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Read the docstrings from the source. As pydantic descriptions, they would get into the agent's instructions."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    docstrings = {}
    for statements in itertools.pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[key] = text
    return docstrings


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default is None else f"`{json.dumps(to_jsonable_python(field.default))}`"


def _commands() -> Iterator[str]:
    root = click.Context(cli, info_name="trainwright", obj=CliContext(SharedOptions(), io.StringIO()))
    yield from ("## Options of every command", "")
    yield from _options([option for option in cli.params if option.name != "version"], root)
    for heading, commands in cli.sections(root).items():
        yield from (f"## {heading}", "")
        for name, command in commands.items():
            yield from _command(click.Context(command, parent=root, info_name=name))


def _command(context: click.Context) -> Iterator[str]:
    command = context.command
    if not isinstance(command, click.Group) or command.invoke_without_command:
        yield from (f"### {context.command_path.removeprefix('trainwright ')}", "")
        yield from (f"`{context.command_path} {' '.join(command.collect_usage_pieces(context))}`", "")
        yield from (inspect.cleandoc(command.help or ""), "")
        shared = {option.name for option in cli.params}
        yield from _options([option for option in command.params if option.name not in shared], context)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command(click.Context(command.get_command(context, name), parent=context, info_name=name))


def _options(parameters: Sequence[click.Parameter], context: click.Context) -> Iterator[str]:
    records = [option.get_help_record(context) for option in parameters if isinstance(option, click.Option)]
    if records:
        yield from _table([["Option", "Meaning"], *([f"`{flag}`", text] for flag, text in filter(None, records))])


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    header, *body = rows
    for row in (header, ["---"] * len(header), *body):
        yield "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |"
    yield ""


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")
