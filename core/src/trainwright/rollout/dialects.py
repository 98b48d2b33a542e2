"""The formats in which a model can call tools. Each format is called a dialect."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol

from .messages import Message, ToolCall, Turn
from .tools import Parameter, Tool

DialectName = Literal["native", "compact"]
ANSWER = Tool("answer", "Give the final answer.", (Parameter("value", "str"),))


class Dialect(Protocol):
    """A tool-call format: how tools are described to a model, and how its calls are parsed and answered."""

    def system(self, text: str, tools: Sequence[Tool]) -> str:
        """Return the system prompt, extended with a description of the tools if the dialect needs one."""

    def offered(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """Return the tools that are passed to the policy together with the messages."""

    def read(self, turn: Turn, tools: Sequence[Tool], number: int) -> Turn:
        """Return the turn with its calls parsed. `number` is the turn's index, which makes call ids unique."""

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        """Return the text that a model would write to make this call."""

    def said(self, turn: Turn) -> Message:
        """Return the assistant message for a turn that `read` has parsed."""

    def result(self, call: ToolCall, text: str) -> Message:
        """Return the message that gives a tool's reply to the model."""


class Native:
    """Tool calls through the model's own chat template or API. Calls left in the text are parsed in Qwen3's format.

    The parsing matches prime-rl's renderer, so that training and evaluation agree. A block that is not closed, is not
    JSON or has no name is not a call, and the reply's text ends at the first block. With `report_bad_calls`, which
    agents use, such a block gets an error reply instead of being ignored.
    """

    _BLOCK = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
    _UNREADABLE = ToolCall("invalid", error='a tool call is JSON: {"name": ..., "arguments": {...}}')

    def __init__(self, *, report_bad_calls: bool = False) -> None:
        self._report_bad_calls = report_bad_calls

    def system(self, text: str, tools: Sequence[Tool]) -> str:
        return text

    def offered(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        return tools

    def read(self, turn: Turn, tools: Sequence[Tool], number: int) -> Turn:
        text, calls = turn.text, turn.calls
        if not calls:
            reply = text.split("</think>", 1)[-1]
            calls = tuple(self._calls_in(reply))
            text = text.removesuffix(reply) + reply.partition("<tool_call>")[0]
        if not self._report_bad_calls:
            text = text.rpartition("</think>")[2]
        named = (replace(call, id=call.id or f"call_{number}_{i}") for i, call in enumerate(calls))
        return replace(turn, text=text.strip(), calls=tuple(named))

    def _calls_in(self, reply: str) -> Iterator[ToolCall]:
        for body, closing_tag in self._BLOCK.findall(reply):
            call = self._parse(body)
            if self._report_bad_calls:
                yield call or self._UNREADABLE
            elif call and closing_tag:
                yield call

    @staticmethod
    def _parse(body: str) -> ToolCall | None:
        try:
            data = json.loads(body.strip())
        except (ValueError, RecursionError):
            return None
        if not isinstance(data, dict) or not isinstance(data.get("name"), str) or not data["name"]:
            return None
        return parse_call(data["name"], data.get("arguments") or None)

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        body = json.dumps({"name": call.name, "arguments": dict(call.arguments)}, ensure_ascii=False)
        return f"<tool_call>\n{body}\n</tool_call>"

    def said(self, turn: Turn) -> Message:
        message: Message = {**turn.echo, "role": "assistant", "content": turn.text}
        if turn.calls:
            # The arguments are serialised again, because endpoints reject a history that holds invalid JSON.
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(dict(call.arguments))},
                }
                for call in turn.calls
            ]
        return message

    def result(self, call: ToolCall, text: str) -> Message:
        return {"role": "tool", "tool_call_id": call.id, "content": text}


class Compact:
    """A format for very small models: one call on the reply's first line, such as `lookup(Ada, boss)`."""

    _CALL = re.compile(r"([A-Za-z_]\w*)\((.*)\)\.?")
    _ARGUMENT = re.compile(r'\s*(?:("(?:[^"\\]|\\.)*")\s*|([^,]*))(,|\Z)')

    def system(self, text: str, tools: Sequence[Tool]) -> str:
        lines = [f"{t.name}({', '.join(p.name for p in t.parameters)}): {t.description}" for t in tools]
        return "\n".join([f"{text} Reply with one call.".strip(), *lines])

    def offered(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        return ()

    def read(self, turn: Turn, tools: Sequence[Tool], number: int) -> Turn:
        if turn.calls:
            return replace(turn, text=self.write(turn.calls[0], tools), calls=turn.calls[:1])
        line, newline, _ = turn.text.lstrip().partition("\n")
        match = self._CALL.fullmatch(line.strip())
        if not match or (turn.stop_reason != "stop" and not newline):
            return turn
        return replace(turn, calls=(self._parse(match[1], match[2].strip(), tools),))

    def _parse(self, name: str, body: str, tools: Sequence[Tool]) -> ToolCall:
        tool = next((tool for tool in tools if tool.name == name), None)
        if tool is None or not body:
            return ToolCall(name)
        names = [p.name for p in tool.parameters]
        values = [_unquote(body)] if len(names) == 1 else self._split(body)
        if len(values) > len(names):
            return ToolCall(name, error=f"{name} takes {len(names)} arguments, not {len(values)}")
        return ToolCall(name, dict(zip(names, values, strict=False)))

    def _split(self, body: str) -> list[str]:
        values = []
        for match in self._ARGUMENT.finditer(body):
            values.append(_unquote(match[1] or match[2].strip()))
            if not match[3]:
                break
        return values

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        names = next(([p.name for p in t.parameters] for t in tools if t.name == call.name), list(call.arguments))
        values = [str(call.arguments[name]) for name in names if name in call.arguments]
        return f"{call.name}({', '.join(_quote(value, alone=len(names) == 1) for value in values)})"

    def said(self, turn: Turn) -> Message:
        return {**turn.echo, "role": "assistant", "content": turn.text}

    def result(self, call: ToolCall, text: str) -> Message:
        return {"role": "user", "content": text}


DIALECTS: dict[DialectName, Dialect] = {"native": Native(), "compact": Compact()}
AGENT_DIALECTS: dict[DialectName, Dialect] = {**DIALECTS, "native": Native(report_bad_calls=True)}


def parse_call(name: str, arguments: Any, id: str = "") -> ToolCall:
    """Make a call from arguments in any form that models send: an object, nothing, JSON text, or JSON inside JSON.

    Arguments that cannot be parsed raise nothing. The call's `error` describes them.
    """
    try:
        for _ in range(2):
            if isinstance(arguments, str):
                arguments = json.loads(arguments) if arguments.strip() else None
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        return ToolCall(name, id=id, error=f"the arguments are not valid JSON ({str(error)[:100]})")
    if arguments is not None and not isinstance(arguments, dict):
        return ToolCall(name, id=id, error="the arguments must be a JSON object")
    return ToolCall(name, arguments or {}, id)


def _unquote(text: str) -> str:
    if text.startswith('"'):
        try:
            return str(json.loads(text)).encode().decode()
        except ValueError:
            pass
    return text


def _quote(value: str, *, alone: bool) -> str:
    """Quote an argument only if parsing would otherwise change it. `alone` says that it is the only argument."""
    is_plain = bool(value) and value == value.strip() and value.isprintable() and not value.startswith('"')
    return value if is_plain and (alone or "," not in value) else json.dumps(value)
