"""The two dialects in which a model can use tools: through its chat template, or in a form for very small models."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, Protocol

from .call_formats import END_OF_THINKING, CallFormat, QwenJson, is_unreadable, parse_reply, without_thinking
from .messages import Message, ToolCall, Turn
from .tools import Parameter, Tool

DialectName = Literal["native", "compact"]
ANSWER = Tool("answer", "Give the final answer.", (Parameter("value", "str"),))


class Dialect(Protocol):
    """How tools are described to a model, and how its calls are parsed and answered."""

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
    """Tool calls through the model's own chat template or API. Calls left in the text are parsed in the `formats`.

    The reply's text ends at the first call. As in prime-rl's renderer, a malformed call is ignored. With
    `report_bad_calls`, which agents use, it gets an error reply instead, and the model's thinking stays in the text.
    """

    def __init__(self, *, report_bad_calls: bool = False, formats: Sequence[CallFormat] = ()) -> None:
        self._report_bad_calls = report_bad_calls
        others = [other for other in formats if other.name != QwenJson.name]
        self._formats = [QwenJson(needs_closing_tag=not report_bad_calls), *others]

    def system(self, text: str, tools: Sequence[Tool]) -> str:
        return text

    def offered(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        return tools

    def read(self, turn: Turn, tools: Sequence[Tool], number: int) -> Turn:
        text, calls = turn.text, turn.calls
        if not calls:
            parsed = parse_reply(text, self._formats, tools, is_agents=self._report_bad_calls)
            text = parsed.text
            calls = tuple(call for call in parsed.calls if self._report_bad_calls or not is_unreadable(call))
        if not self._report_bad_calls:
            text = without_thinking(text)
        named = (replace(call, id=call.id or f"call_{number}_{i}") for i, call in enumerate(calls))
        return replace(turn, text=text.strip(), calls=tuple(named))

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        return self._formats[0].write([call])

    def said(self, turn: Turn) -> Message:
        message: Message = {**turn.echo, "role": "assistant", "content": turn.text}
        if turn.calls:
            # The arguments are serialised again, because endpoints reject a history that holds invalid JSON.
            message["tool_calls"] = [
                {
                    **call.echo,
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

    _CALL = re.compile(r"([^\W\d]\w*)\((.*)\)\.?")
    _QUOTED = r'"(?:[^"\\]|\\.)*"'
    _CONTAINER = rf'\[(?:{_QUOTED}|[^"\[\]])*\]'

    def system(self, text: str, tools: Sequence[Tool]) -> str:
        lines = [f"{t.name}({', '.join(map(_describe, t.parameters))}): {t.description}" for t in tools]
        return "\n".join([f"{text} Reply with one call.".strip(), *lines])

    def offered(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        return ()

    def read(self, turn: Turn, tools: Sequence[Tool], number: int) -> Turn:
        if turn.calls:
            return replace(turn, text=self.write(turn.calls[0], tools), calls=turn.calls[:1])
        reply = turn.text.lstrip()
        if reply.startswith("<think>"):
            reply = reply.partition(END_OF_THINKING)[2].lstrip()
        line, newline, _ = reply.partition("\n")
        match = self._CALL.fullmatch(line.strip())
        if not match or (turn.stop_reason != "stop" and not newline):
            return turn
        return replace(turn, calls=(self._parse(match[1], match[2].strip(), tools),))

    def _parse(self, name: str, body: str, tools: Sequence[Tool]) -> ToolCall:
        tool = next((tool for tool in tools if tool.name == name), None)
        if tool is None or not body:
            return ToolCall(name)
        names = [p.name for p in tool.parameters]
        if len(names) == 1:
            return ToolCall(name, {names[0]: _unquote(body)})
        values = list(self._split(body, tool))
        if len(values) > len(names):
            return ToolCall(name, error=f"{name} takes {len(names)} arguments, not {len(values)}")
        return ToolCall(
            name, {keyword or by_position: value for by_position, (keyword, value) in zip(names, values, strict=False)}
        )

    def _split(self, body: str, tool: Tool) -> Iterator[tuple[str | None, str]]:
        """Yield each argument's keyword, if it has one, and its text. A call can name its arguments to skip one."""
        can_skip = any(not p.required for p in tool.parameters[:-1])
        keywords = "|".join(p.name for p in tool.parameters) if can_skip else "(?!)"
        has_containers = any("list" in p.type or "dict" in p.type for p in tool.parameters)
        container = self._CONTAINER if has_containers else "(?!)"
        pattern = rf"\s*(?:({keywords})=)?(?:({self._QUOTED}|{container})\s*|([^,]*))(,|\Z)"
        for match in re.finditer(pattern, body):
            yield match[1], _unquote(match[2] or match[3].strip())
            if not match[4]:
                break

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        names = next(([p.name for p in t.parameters] for t in tools if t.name == call.name), list(call.arguments))
        arguments, has_skipped = [], False
        for name in names:
            value = call.arguments.get(name)
            if value is None:
                has_skipped = True
                continue
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
            is_flat_list = isinstance(value, list) and text.isprintable() and re.fullmatch(self._CONTAINER, text)
            text = text if is_flat_list else _quote(text, names)
            arguments.append(f"{name}={text}" if has_skipped else text)
        return f"{call.name}({', '.join(arguments)})"

    def said(self, turn: Turn) -> Message:
        return {**turn.echo, "role": "assistant", "content": turn.text}

    def result(self, call: ToolCall, text: str) -> Message:
        return {"role": "user", "content": text}


DIALECTS: dict[DialectName, Dialect] = {"native": Native(), "compact": Compact()}


def agent_dialect(name: DialectName, formats: Sequence[CallFormat]) -> Dialect:
    """Return the dialect of an agent. Its model may be unknown, so calls in any of the formats are made."""
    return Native(report_bad_calls=True, formats=formats) if name == "native" else DIALECTS[name]


def _unquote(text: str) -> str:
    if text.startswith('"'):
        try:
            return str(json.loads(text)).encode().decode()
        except ValueError:
            pass
    return text


def _quote(value: str, names: Sequence[str]) -> str:
    """Quote an argument only if parsing would otherwise change it. `names` are those of the tool's parameters."""
    is_plain = bool(value) and value == value.strip() and value.isprintable() and not value.startswith('"')
    if len(names) > 1 and ("," in value or value.startswith(("[", *(f"{name}=" for name in names)))):
        is_plain = False
    return value if is_plain else json.dumps(value)


def _describe(parameter: Parameter) -> str:
    """Return a parameter's name, with its type if a model could not guess how to write the argument."""
    is_simple = parameter.type.removesuffix(" | None") in ("str", "int", "float", "bool")
    return parameter.name if is_simple else f"{parameter.name}: {parameter.type}"
