"""The formats of Gemma 4 and FunctionGemma. They resemble JSON, but a string lies between two tokens, unescaped."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from trainwright import CallFormat, ParsedReply, Tool, ToolCall, parse_call


class _GemmaCalls(CallFormat):
    opening: ClassVar[str]
    closing: ClassVar[str]
    quote: ClassVar[str]

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(f"{self.opening}call:{call.name}{self._write(call.arguments)}{self.closing}" for call in calls)

    def _write(self, value: object) -> str:
        if isinstance(value, Mapping):
            pairs = [
                f"{key if key.isidentifier() else self._write(key)}:{self._write(value[key])}" for key in sorted(value)
            ]
            return "{" + ",".join(pairs) + "}"
        if isinstance(value, list | tuple):
            return "[" + ",".join(map(self._write, value)) + "]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else json.dumps(value)

    def parse(self, reply: str, tools: Sequence[Tool]) -> ParsedReply:
        text, opening, rest = reply.partition(self.opening)
        calls = []
        while opening:
            reader = _Reader(rest, self.quote)
            try:
                name = reader.take(r"call:([^\s{]+)")[1]
                arguments = reader.value()
                reader.take(re.escape(self.closing))
            except (ValueError, RecursionError):
                calls.append(
                    self.unreadable(f"a tool call is {self.write([ToolCall('NAME', {'parameter': 'value'})])}")
                )
                break
            calls.append(parse_call(name, arguments))
            _, opening, rest = rest[reader.position :].partition(self.opening)
        return ParsedReply(text, tuple(calls))


class Gemma4(_GemmaCalls):
    """`<|tool_call>call:lookup{place:<|"|>shelf<|"|>}<tool_call|>`."""

    name = "gemma4"
    opening, closing, quote = "<|tool_call>", "<tool_call|>", '<|"|>'


class FunctionGemma(_GemmaCalls):
    """`<start_function_call>call:lookup{place:<escape>shelf<escape>}<end_function_call>`."""

    name = "function_gemma"
    opening, closing, quote = "<start_function_call>", "<end_function_call>", "<escape>"


class _Reader:
    """Reads values from the start of a text. Its methods raise ValueError where the text breaks the format."""

    def __init__(self, text: str, quote: str) -> None:
        self.position = 0
        self._text = text
        # A quote ends a string only where the format can go on, so most strings that contain the quote survive.
        self._string = rf"{re.escape(quote)}(.*?){re.escape(quote)}(?=\s*[,:}}\]])"

    def value(self) -> object:
        if string := self._skip(self._string):
            return string[1]
        if self._skip(r"\{"):
            return dict(self._pair() for _ in iter(lambda: self._has_member(r"\}"), False))
        if self._skip(r"\["):
            return [self.value() for _ in iter(lambda: self._has_member(r"\]"), False)]
        word = self.take(r"[\w.+-]+")[0]
        return None if word == "None" else json.loads(word.lower())

    def _has_member(self, closing: str) -> bool:
        self._skip(",")
        return not self._skip(closing)

    def _pair(self) -> tuple[str, object]:
        key = (self._skip(self._string) or self.take(r"([^\s:,{}\[\]<]+(?: [^\s:,{}\[\]<]+)*)"))[1]
        self.take(":")
        return key, self.value()

    def take(self, pattern: str) -> re.Match[str]:
        if match := self._skip(pattern):
            return match
        raise ValueError(f"expected {pattern}")

    def _skip(self, pattern: str) -> re.Match[str] | None:
        self.position = len(self._text) - len(self._text[self.position :].lstrip())
        match = re.compile(pattern, re.DOTALL).match(self._text, self.position)
        if match:
            self.position = match.end()
        return match
