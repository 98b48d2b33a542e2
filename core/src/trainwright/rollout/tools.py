"""Describes a tool to a model, and converts the model's arguments to the tool's types."""

from __future__ import annotations

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
MAX_TOOL_OUTPUT = 4000


@dataclass(frozen=True)
class Parameter:
    """A parameter of a tool. Its `type` is "str", "int", "float" or "bool"."""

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
        """Describe a function as a tool. Its first parameter receives the item, and the model never sees it.

        Raises TypeError if the other parameters are not named parameters of the supported types.
        """
        name = function.__name__
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or parameters[0].kind is parameters[0].KEYWORD_ONLY:
            raise TypeError(f"{name} must take the task as its first parameter")
        described = []
        for parameter in parameters[1:]:
            kind = getattr(parameter.annotation, "__name__", parameter.annotation)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{name}: {parameter} must be an ordinary named parameter")
            if not isinstance(kind, str) or kind not in JSON_TYPES:
                raise TypeError(f"{name}: annotate {parameter.name} as str, int, float or bool")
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
            "properties": {p.name: {"type": JSON_TYPES[p.type]} for p in self.parameters},
            "required": [p.name for p in self.parameters if p.required],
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
            if arguments.get(name) is not None:
                bound[name] = _convert(arguments[name], parameter)
            elif parameter.required:
                raise ValueError(f"{self.name} needs {name}")
        return bound


def _convert(value: object, parameter: Parameter) -> object:
    if isinstance(value, str | int | float):
        text = str(value).strip()
        if parameter.type == "str" and not isinstance(value, bool):
            return str(value)
        if parameter.type == "bool" and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if parameter.type == "int" and re.fullmatch(r"[+-]?[0-9]{1,100}(\.0+)?", text):
            return int(text.partition(".")[0])
        if parameter.type == "float":
            try:
                if math.isfinite(number := float(text)):
                    return number
            except ValueError:
                pass
    raise ValueError(f"{parameter.name} must be of type {parameter.type}, not {repr(value)[:60]}")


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
