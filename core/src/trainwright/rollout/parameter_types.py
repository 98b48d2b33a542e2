"""The types that a tool's parameter can have.

A type is stored as the text of its annotation in a standard spelling, such as `int` or `list[str] | None`.
"""

from __future__ import annotations

import ast
import collections.abc
import contextlib
import functools
import json
import math
import re
import types
import typing
from typing import Any

SUPPORTED = "str, int, float, bool, Literal[...], list[...], dict[str, ...], or a union of them with or without None"
_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "None": "null"}
_JSON_TYPES |= {"list": "array", "dict": "object"}
_LISTS = (list, collections.abc.Sequence)
_DICTS = (dict, collections.abc.Mapping)

Schema = dict[str, Any]
"""A JSON schema."""


def spell(annotation: Any) -> str:
    """Return the standard spelling of an annotation. Raises TypeError if the type is not supported."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (None, type(None)):
        return "None"
    if origin in (str, int, float, bool):
        return str(origin.__name__)
    if origin is typing.Annotated:
        return spell(arguments[0])
    if origin is typing.Literal and all(type(value) in (str, int, bool, type(None)) for value in arguments):
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(map(spell, arguments), key=lambda name: name == "None"))
    if origin in _LISTS:
        return "list" if arguments in ((), (Any,)) else f"list[{spell(arguments[0])}]"
    if origin in _DICTS and arguments[:1] in ((), (str,)):
        return "dict" if arguments[1:] in ((), (Any,)) else f"dict[str, {spell(arguments[1])}]"
    raise TypeError(f"{annotation} is not supported")


def schema_of(spelling: str) -> Schema:
    """Return the JSON schema of a type."""
    return {"type": _JSON_TYPES[spelling]} if spelling in _JSON_TYPES else _schema_of_node(_parsed(spelling))


@functools.cache
def _parsed(spelling: str) -> ast.expr:
    return ast.parse(spelling, mode="eval").body


def _schema_of_node(node: ast.expr) -> Schema:
    match node:
        case ast.BinOp(left=left, right=right):
            return {"anyOf": [*alternatives(_schema_of_node(left)), _schema_of_node(right)]}
        case ast.Subscript(value=ast.Name("Literal"), slice=written):
            values = list(map(ast.literal_eval, written.elts if isinstance(written, ast.Tuple) else [written]))
            by_type: dict[str, list[Any]] = {}
            for value in values:
                by_type.setdefault(_JSON_TYPES[spell(type(value))], []).append(value)
            schemas = [{"type": name, "enum": members} for name, members in by_type.items()]
            return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        case ast.Subscript(value=ast.Name("list"), slice=member):
            return {"type": "array", "items": _schema_of_node(member)}
        case ast.Subscript(value=ast.Name("dict"), slice=ast.Tuple([_, member])):
            return {"type": "object", "additionalProperties": _schema_of_node(member)}
    return {"type": _JSON_TYPES[ast.unparse(node)]}


def alternatives(schema: Schema) -> list[Schema]:
    """Return the members of a union, or else a list of just the schema."""
    if "anyOf" not in schema:
        return [schema]
    return [alternative for member in schema["anyOf"] for alternative in alternatives(member)]


def shown_schema(spelling: str) -> Schema:
    """Return the schema that a model is shown. It leaves None out, because many chat templates need a single type."""
    members = [member for member in alternatives(schema_of(spelling)) if member["type"] != "null"]
    return {"anyOf": members} if len(members) > 1 else (members or [{"type": "null"}])[0]


def convert(value: object, schema: Schema) -> object:
    """Return a model's argument as a value of the schema's type. Raises ValueError if it cannot be one.

    Some call formats write every argument as text, so text is also read as a number, a list or whatever else is needed.
    """
    if "anyOf" in schema:
        own_type = _JSON_TYPES.get("None" if value is None else type(value).__name__)
        for member in sorted(alternatives(schema), key=lambda member: member["type"] != own_type):
            with contextlib.suppress(ValueError):
                return convert(value, member)
        raise ValueError("no member of the union fits")
    if "type" not in schema:
        return value
    if schema["type"] in ("array", "object"):
        return _convert_container(value, schema)
    converted = _convert_scalar(value, schema["type"])
    if converted not in schema.get("enum", [converted]):
        raise ValueError("the value is not one of the choices")
    return converted


def _convert_container(value: object, schema: Schema) -> object:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = python_literal(str(value).strip())
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    if schema["type"] == "array" and isinstance(value, list | tuple):
        return [convert(member, schema.get("items", {})) for member in value]
    if schema["type"] == "object" and isinstance(value, dict):
        return {key: convert(member, schema.get("additionalProperties", {})) for key, member in value.items()}
    raise ValueError("the value is another kind of container, or none")


def python_literal(source: str) -> object:
    """Return the JSON value that Python source spells. Raises ValueError for any other text."""
    try:
        return json.loads(json.dumps(ast.literal_eval(source)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("the text is not a literal") from error


def _convert_scalar(value: object, json_type: str) -> object:
    text = str(value).strip()
    if json_type == "null" and text in ("None", "null"):
        return None
    if isinstance(value, str | int | float):
        if json_type == "string" and not isinstance(value, bool):
            return str(value)
        if json_type == "boolean" and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if json_type == "integer" and re.fullmatch(r"[+-]?[0-9]{1,100}(\.0+)?", text):
            return int(text.partition(".")[0])
        if json_type == "number" and math.isfinite(number := float(text)):
            return number
    raise ValueError("the value has another type")
