"""Describes a tool to a model, and converts the model's arguments to the tool's types."""

from __future__ import annotations

import inspect
import json
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .parameter_types import SUPPORTED, alternatives, convert, schema_of, shown_schema, spell

MAX_TOOL_OUTPUT = 4000
_ITEM_NAMES = ("task", "item")


@dataclass(frozen=True)
class Parameter:
    """A parameter of a tool. Its `type` is the text of its annotation, such as "int" or "list[str] | None"."""

    name: str
    type: str
    required: bool = True


@dataclass(frozen=True)
class Tool:
    """The name, description and parameters of a tool, as a model is shown them."""

    name: str
    description: str
    parameters: tuple[Parameter, ...] = ()

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Tool:
        """Describe a function as a tool. If its first parameter receives the item, the model never sees that one.

        Raises TypeError if the other parameters are not named parameters of the supported types.
        """
        name = function.__name__
        parameters = list(inspect.signature(function).parameters.values())
        described = []
        for parameter in parameters[1:] if takes_item(function) else parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{name}: {parameter} must be an ordinary named parameter")
            if (kind := _type_of(function, parameter)) is None:
                raise TypeError(f"{name}: annotate {parameter.name} as {SUPPORTED}")
            described.append(Parameter(parameter.name, kind, parameter.default is parameter.empty))
        return cls(name, " ".join((function.__doc__ or "").split()), tuple(described))

    @property
    def signature(self) -> str:
        """The Python signature that this tool must have in environment.py."""
        rest = [f"{p.name}: {p.type}{'' if p.required else ' = ...'}" for p in self.parameters]
        return f"{self.name}({', '.join(['task', *rest])})"

    def schema(self) -> dict[str, Any]:
        """Return the JSON schema of the tool, in the form that chat APIs and chat templates take."""
        parameters = {
            "type": "object",
            "properties": {p.name: shown_schema(p.type) for p in self.parameters},
            "required": [p.name for p in self.parameters if p.required and not _allows_none(p)],
        }
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": parameters},
        }

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Convert arguments to the parameters' types. Raises ValueError with a message for the model."""
        known = {p.name: p for p in self.parameters}
        for name in arguments:
            if name not in known:
                raise ValueError(f"{self.name} has no parameter {name[:40]!r}; it takes ({', '.join(known)})")
        bound = {}
        for name, parameter in known.items():
            if (value := arguments.get(name)) is not None:
                try:
                    bound[name] = convert(value, schema_of(parameter.type))
                except ValueError:
                    raise ValueError(f"{name} must be of type {parameter.type}, not {repr(value)[:60]}") from None
            elif _allows_none(parameter) and (parameter.required or name in arguments):
                bound[name] = None
            elif parameter.required:
                raise ValueError(f"{self.name} needs {name}")
        return bound


def takes_item(function: Callable[..., Any]) -> bool:
    """Return whether a tool's first parameter receives the item.

    It does unless it is keyword-only, or has a type that an item cannot have and is not named `task` or `item`.
    """
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    if first.name in _ITEM_NAMES:  # This runs for every tool call, and the usual case needs no annotation evaluated.
        return True
    kind = _type_of(function, first)
    return kind is None or kind.startswith("dict")


def run_tool(function: Callable[..., Any], item: object, arguments: Mapping[str, Any]) -> Any:
    """Call a tool's function, with the item if it takes one. The result may need to be awaited."""
    return function(item, **arguments) if takes_item(function) else function(**arguments)


def _type_of(function: Callable[..., Any], parameter: inspect.Parameter) -> str | None:
    """Return a parameter's type, or None if it has no supported one. Without an annotation, the default shows it."""
    annotation = parameter.annotation
    if annotation is parameter.empty and parameter.default is not None:
        annotation = type(parameter.default)
    try:
        if isinstance(annotation, str):  # The source may lack the imports, since Python never evaluates such text.
            annotation = eval(annotation, vars(typing) | getattr(inspect.unwrap(function), "__globals__", {}))
        return spell(annotation)
    except Exception:
        return None


def _allows_none(parameter: Parameter) -> bool:
    return any(member["type"] == "null" for member in alternatives(schema_of(parameter.type)))


def clip_text(text: str, limit: int = MAX_TOOL_OUTPUT) -> str:
    """Cut text to a number of characters, and replace the characters that UTF-8 cannot encode."""
    if len(text) > limit:
        text = f"{text[:limit]}\n[cut at {limit} of {len(text)} characters]"
    return text.encode(errors="replace").decode()


def as_reply(value: object) -> str:
    """Return the text that the model is shown for a tool's return value."""
    if isinstance(value, dict | list):
        return clip_text(json.dumps(value, default=str, ensure_ascii=False))
    return clip_text(str(value))
