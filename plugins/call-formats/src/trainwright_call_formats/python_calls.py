"""The formats of OLMo 3 and LFM2, which write calls as Python does. The source is only parsed, and never run."""

import ast
import json
import warnings
from collections.abc import Callable, Sequence
from typing import ClassVar

from trainwright import CallFormat, ParsedReply, Tool, ToolCall, parse_call

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_MOST_TAGS_IN_ARGUMENTS = 100


class _PythonCalls(CallFormat):
    opening: ClassVar[str]
    closing: ClassVar[str]

    def parse(self, reply: str, tools: Sequence[Tool]) -> ParsedReply:
        text, opening, rest = reply.partition(self.opening)
        calls: list[ToolCall] = []
        while opening:
            block_calls, rest = self._read_block(rest, tools)
            calls += block_calls
            _, opening, rest = rest.partition(self.opening)
        return ParsedReply(text, tuple(calls))

    def _read_block(self, text: str, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
        """Read up to the first closing tag that is not inside an argument. Returns the calls and the remaining text."""
        pieces = text.split(self.closing, _MOST_TAGS_IN_ARGUMENTS)
        for count in range(1, len(pieces)):
            try:
                return _read_calls(self.closing.join(pieces[:count]), tools), self.closing.join(pieces[count:])
            except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                continue
        example = self.write([ToolCall("NAME", {"parameter": "value"})])
        return [self.unreadable(f"a tool call is {example}, and each argument is a literal")], ""


class Olmo(_PythonCalls):
    """`<function_calls>lookup(place="shelf")</function_calls>`, with one call on each line."""

    name = "olmo"
    opening, closing = "<function_calls>", "</function_calls>"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.opening + "\n".join(_write_call(call, _as_json) for call in calls) + self.closing


class Lfm2(_PythonCalls):
    """`<|tool_call_start|>[lookup(place='shelf')]<|tool_call_end|>`, with all the calls in one list."""

    name = "lfm2"
    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.opening}[{', '.join(_write_call(call, repr) for call in calls)}]{self.closing}"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_call(call: ToolCall, write_value: Callable[[object], str]) -> str:
    arguments = [f"{name}={write_value(value)}" for name, value in call.arguments.items()]
    return f"{call.name}({', '.join(arguments)})"


def _read_calls(source: str, tools: Sequence[Tool]) -> list[ToolCall]:
    with warnings.catch_warnings(action="ignore"):  # Python warns about unknown escapes, such as those of a regex.
        statements = ast.parse(source.strip()).body
    calls = []
    for statement in statements:
        if not isinstance(statement, ast.Expr):
            raise ValueError("a statement is not a call")
        nodes = statement.value.elts if isinstance(statement.value, ast.List) else [statement.value]
        calls += [_read_call(node, tools) for node in nodes]
    if not calls:
        raise ValueError("there is no call")
    return calls


def _read_call(node: ast.expr, tools: Sequence[Tool]) -> ToolCall:
    if not isinstance(node, ast.Call) or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("an expression is not a call")
    name = ast.unparse(node.func)
    names = [parameter.name for tool in tools if tool.name == name for parameter in tool.parameters]
    pairs = [*zip(names, node.args, strict=False), *((keyword.arg, keyword.value) for keyword in node.keywords)]
    arguments = {key: ast.literal_eval(_JsonConstants().visit(value)) for key, value in pairs}
    if len(arguments) < len(node.args) + len(node.keywords):
        return ToolCall(name, error=f"give each argument of {name} once, as name=value")
    # Going through JSON joins the two halves of a character that was escaped as JSON does, and turns tuples into lists.
    return parse_call(name, json.dumps(arguments))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
