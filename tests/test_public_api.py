"""Programs that were written against a release keep working, so everything in the fixture must still exist.

After adding to the API, write the fixture again with `python tests/test_public_api.py`.
"""

import dataclasses
import inspect
import typing
from pathlib import Path

import click
import pydantic

import trainwright as tw
from trainwright import commands as command_helpers
from trainwright import evidence, fleet, hookspecs, testing, tuning
from trainwright.cli.main import cli
from trainwright.effective_settings import effective_settings
from trainwright.inputs.tables import flatten

PINNED = Path(__file__).parent / "fixtures" / "public_api.txt"


def parameters(name, function):
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else index
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_"):
            need = "required" if parameter.default is parameter.empty else "optional"
            yield f"{name}({parameter.name}) {place} {need}"


def members(name, kind):
    yield name
    if issubclass(kind, pydantic.BaseModel):
        yield from (f"{name}.{field}" for field in kind.model_fields)
    elif dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if not field.name.startswith("_"))
    for owner in kind.__mro__:
        for member, value in vars(owner).items() if owner.__module__.startswith("trainwright") else ():
            if inspect.isfunction(value) and (member == "__init__" or not member.startswith("_")):
                if value.__module__.startswith("trainwright"):
                    yield from parameters(f"{name}.{member}", getattr(kind, member))
            elif not member.startswith(("_", "model_")):
                yield f"{name}.{member}"


def commands(path, command):
    yield path
    yield from (f"{path} {option}" for parameter in command.params for option in parameter.opts)
    for name, below in command.commands.items() if isinstance(command, click.Group) else ():
        yield from commands(f"{path} {name}", below)


def public_objects():
    public = {name: getattr(tw, name) for name in tw.__all__}
    modules = {"fleet": fleet, "evidence": evidence, "tuning": tuning, "commands": command_helpers}
    for prefix, module in modules.items():
        public |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return public


def surface():
    """Yield a line for each public name, argument, hook, command, flag and config key."""
    for name, value in public_objects().items():
        if inspect.isclass(value) and value.__module__.startswith("trainwright"):
            yield from members(name, value)
        else:
            yield from parameters(name, value) if inspect.isfunction(value) else [name]
    yield from (f"testing.{name}" for name in testing.__all__)
    for name, hook in vars(hookspecs).items():
        if hasattr(hook, "trainwright_spec") and inspect.isfunction(hook):
            yield f"hook {name}"
            yield from (f"hook {name}({argument})" for argument in inspect.signature(hook).parameters)
    yield from commands("trainwright", cli)
    registry = tw.Registry()
    yield from (f"setting {'.'.join(key)}" for key, _ in flatten(effective_settings(tw.Settings(), registry)))
    for entry in registry.entries():
        yield f"{entry.kind} {entry.name}"
        if entry.kind == "command":
            yield from commands(f"trainwright {entry.name}", entry.plugin)
        elif entry.kind != "call_format":
            yield from (f"{entry.kind} {entry.name} {key}" for key in entry.plugin.Config.model_fields)


def classes_in(annotation):
    if inspect.isclass(annotation):
        yield annotation
    for argument in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(argument)


def public_annotations(value):
    """Yield the annotations of a function, or of a class's public fields, properties and methods."""
    if inspect.isfunction(value):
        yield from (hint for name, hint in typing.get_type_hints(value).items() if not name.startswith("_"))
    elif inspect.isclass(value):
        for owner in value.__mro__:
            if owner.__module__.startswith("trainwright"):
                fields = inspect.get_annotations(owner, eval_str=True)
                yield from (hint for name, hint in fields.items() if not name.startswith("_"))
                for name, member in list(vars(owner).items()):
                    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                    is_ours = inspect.isfunction(function) and function.__module__.startswith("trainwright")
                    if is_ours and (name == "__init__" or not name.startswith("_")):
                        yield from public_annotations(function)


def test_every_type_in_a_public_signature_is_exported():
    public = public_objects()
    missing = {
        f"{used.__qualname__}, used by {name}"
        for name, value in public.items()
        for annotation in public_annotations(value)
        for used in classes_in(annotation)
        if used.__module__.startswith("trainwright") and not any(used is other for other in public.values())
    }
    assert not missing


def test_the_public_surface_is_the_pinned_one():
    pinned, current = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - current, "this breaks programs written against a release"
    assert not current - pinned, "new public names must be pinned"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
