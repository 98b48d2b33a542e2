"""Parses tool calls in Qwen3.5's XML format, and keeps each value exactly as it was written.

The cookbook's parser strips a value's indentation and reads the value as JSON if it can, which corrupts file contents.
This parser leaves every value as text, and the engine converts the text according to the tool's schema.
"""

import re
from collections import deque
from collections.abc import Sequence

from trainwright import ToolCall

_DELIMITER = re.compile(r"(</?tool_call>|<(?:function|parameter)=[^<>\n]*>|</function>|</parameter>)")
_ADVICE = (
    "No call was made. A call is <tool_call><function=NAME><parameter=NAME>VALUE</parameter></function></tool_call>, "
    "and a value cannot hold any of these tags: in code, join such a tag from two strings."
)


class _ParseError(Exception):
    """The reply is malformed. The message is shown to the agent."""


class _TagReader:
    """Reads tags in order. `pieces` alternates between a tag and the text that follows that tag."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self._tags = deque(zip(pieces[::2], pieces[1::2], strict=True))

    def at_end(self) -> bool:
        return not self._tags

    def next_is(self, prefix: str) -> bool:
        return bool(self._tags) and self._tags[0][0].startswith(prefix)

    def expect(self, prefix: str, *, allow_text: bool = False) -> tuple[str, str]:
        """Consume a tag that starts with `prefix`. Return the name in the tag, and the text that follows the tag."""
        if not self._tags:
            raise _ParseError(f"the reply ends where {prefix} should come")
        tag, text = self._tags.popleft()
        if not tag.startswith(prefix):
            raise _ParseError(f"{tag[:60]} stands where {prefix} should")
        if text.strip() and not allow_text:
            raise _ParseError(f"text follows {tag[:60]}")
        return tag[len(prefix) : -1].strip(), text


def read_calls(reply: str) -> tuple[str, tuple[ToolCall, ...]]:
    """Return the text before the first tool call, and the calls.

    A misplaced tag may be part of a value, in which case no call in the reply can be trusted. A malformed reply
    therefore gives a single invalid call that carries the error.
    """
    text, *pieces = _DELIMITER.split(reply)
    reader = _TagReader(pieces)
    calls = []
    try:
        while not reader.at_end():
            calls.append(_read_call(reader))
    except _ParseError as error:
        return text, (ToolCall("invalid", error=f"{error}. {_ADVICE}"),)
    return text, tuple(calls)


def _read_call(reader: _TagReader) -> ToolCall:
    reader.expect("<tool_call>")
    name, _ = reader.expect("<function=")
    arguments = {}
    while reader.next_is("<parameter="):
        parameter, value = reader.expect("<parameter=", allow_text=True)
        reader.expect("</parameter>")
        if parameter in arguments:
            raise _ParseError(f"{parameter[:60]} is given twice")
        # The format puts one newline on each side of a value.
        arguments[parameter] = value.removeprefix("\n").removesuffix("\n")
    reader.expect("</function>")
    reader.expect("</tool_call>", allow_text=True)
    return ToolCall(name, arguments)
