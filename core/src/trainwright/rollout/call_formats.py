"""The ways in which models write their tool calls as text. This module has the base class and the default format."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from .messages import ToolCall
from .tools import Tool

END_OF_THINKING = "</think>"
THINKING = r'(?s)\A(?:.*(?!(?<=\w )</think> ?[^\s\d]|(?<=[`"])</think>[`"])</think>|\s*<think>.*?</think>)'
"""Matches a reply's thinking. It ends at the last closing tag that is not quoted or used as a word in a sentence."""
_TAG_WITHOUT_A_CALL = re.compile(r"<[^<>\s]+>(?!\s*(?:[{\[<]|call:|\w+\(|\Z))")
"""Matches a tag unless what follows it looks like the start of a call in some format."""
_UNREADABLE = "invalid"


@dataclass(frozen=True)
class ParsedReply:
    """The calls in a reply, and the text before the first of them. Without calls, `text` is the whole reply."""

    text: str
    calls: tuple[ToolCall, ...] = ()


class CallFormat(ABC):
    """How one family of models writes tool calls. A model gets the format that can read its chat template's calls."""

    plugin_kind = "call_format"
    name: ClassVar[str]

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str:
        """Return the text of a reply that makes these calls."""

    @abstractmethod
    def parse(self, reply: str, tools: Sequence[Tool]) -> ParsedReply:
        """Find the calls in a reply, and raise nothing. An argument may stay text, since its tool converts it.

        Where a reply starts a call but the call is malformed, give `unreadable(...)` in its place.
        """

    @staticmethod
    def unreadable(advice: str) -> ToolCall:
        """Return the stand-in for a malformed call. An agent is shown the advice."""
        return ToolCall(_UNREADABLE, error=advice)


class QwenJson(CallFormat):
    """A JSON object between <tool_call> tags, as Qwen2.5, Qwen3 and Hermes write it. This is the default format.

    Like prime-rl's renderer, it needs the closing tag, so that training and evaluation agree.
    """

    name = "qwen_json"
    _OPENING, _CLOSING = "<tool_call>", "</tool_call>"

    def __init__(self, *, needs_closing_tag: bool = True) -> None:
        self._needs_closing_tag = needs_closing_tag

    def write(self, calls: Sequence[ToolCall]) -> str:
        bodies = [
            json.dumps({"name": call.name, "arguments": dict(call.arguments)}, ensure_ascii=False) for call in calls
        ]
        return "\n".join(f"{self._OPENING}\n{body}\n{self._CLOSING}" for body in bodies)

    def parse(self, reply: str, tools: Sequence[Tool]) -> ParsedReply:
        text, opening, rest = reply.partition(self._OPENING)
        calls = []
        while opening:
            call, rest = self._read_block(rest.lstrip())
            calls.append(call or self.unreadable('a tool call is JSON: {"name": ..., "arguments": {...}}'))
            _, opening, rest = rest.partition(self._OPENING)
        return ParsedReply(text, tuple(calls))

    def _read_block(self, block: str) -> tuple[ToolCall | None, str]:
        """Return the call at the start of a text, and the text after it. An argument may contain the tags."""
        try:
            data, end = json.JSONDecoder().raw_decode(block)
        except (ValueError, RecursionError):
            data, end = None, 0
        surplus, closing, rest = block[end:].partition(self._CLOSING)
        match data:
            case {"name": str(name)} if name and not surplus.strip() and (closing or not self._needs_closing_tag):
                return parse_call(name, data.get("arguments") or None), rest
        return None, block.partition(self._CLOSING)[2]


def parse_call(name: str, arguments: Any, id: str = "") -> ToolCall:
    """Make a call from arguments in any form that models send: an object, nothing, JSON text, or JSON inside JSON.

    Arguments that cannot be parsed raise nothing. The call's `error` describes them.
    """
    name = name.encode(errors="replace").decode()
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


def is_unreadable(call: ToolCall) -> bool:
    return call.name == _UNREADABLE and call.error is not None


def without_thinking(reply: str) -> str:
    return re.sub(THINKING, "", reply).strip()


def parse_reply(
    reply: str, formats: Sequence[CallFormat], tools: Sequence[Tool], *, is_agents: bool = False
) -> ParsedReply:
    """Parse a reply in whichever of the formats it uses. An answer that only mentions a call's tag stays whole."""
    parsed = _parse_after_thinking(reply, formats, tools, is_agents)
    if is_agents or not parsed.calls or not all(map(is_unreadable, parsed.calls)):
        return parsed
    is_only_mentioned = _TAG_WITHOUT_A_CALL.match(reply, len(parsed.text)) and without_thinking(parsed.text)
    return ParsedReply(reply) if is_only_mentioned else parsed


def _parse_after_thinking(
    reply: str, formats: Sequence[CallFormat], tools: Sequence[Tool], is_agents: bool
) -> ParsedReply:
    """Leave out the calls inside the model's thinking.

    Thinking may lack its opening tag, which some templates put into the prompt. So a closing tag ends the thinking,
    unless it lies inside a call. In an agent's reply, that may be a malformed call, which the agent must be told about.
    """
    whole = _parse_earliest(reply, formats, tools)
    thinking, closing, rest = reply.partition(END_OF_THINKING)
    if not closing:
        return whole
    after = _parse_earliest(rest, formats, tools)
    if whole.calls and len(whole.text) < len(thinking) and not reply.lstrip().startswith("<think>"):
        arguments = json.dumps([dict(call.arguments) for call in whole.calls], ensure_ascii=False)
        all_tags_are_in_calls = arguments.count(END_OF_THINKING) == reply.count(END_OF_THINKING)
        is_one_malformed_call = is_unreadable(whole.calls[0]) and all(map(is_unreadable, after.calls))
        if all_tags_are_in_calls or (is_agents and is_one_malformed_call):
            return whole
    return ParsedReply(thinking + closing + after.text, after.calls)


def _parse_earliest(reply: str, formats: Sequence[CallFormat], tools: Sequence[Tool]) -> ParsedReply:
    """Use the format whose call starts first, because a later match may be text inside that call's arguments.

    Where two formats share an opening tag, the one that can read the call wins, or else the one that is listed later.
    """
    matches = [parsed for parsed in (each.parse(reply, tools) for each in reversed(formats)) if parsed.calls]
    return min(
        matches, key=lambda parsed: (len(parsed.text), is_unreadable(parsed.calls[0])), default=ParsedReply(reply)
    )
