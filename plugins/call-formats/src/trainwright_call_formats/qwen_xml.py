"""The XML format of Qwen3.5 and Qwen3-Coder. Each value is kept exactly as it was written.

Stripping a value's indentation, or reading it as JSON where possible, would corrupt file contents. So every value stays
text, and its tool converts the text to the parameter's type.
"""

import json
import re
from collections import deque
from collections.abc import Sequence

from trainwright import CallFormat, ParsedReply, Tool, ToolCall

_TAG = r"(</?tool_call>|<(?:function|parameter)=[^<>\n]*>|</function>|</parameter>)"
_TAG_ON_ITS_OWN_LINE = re.compile(rf"^{_TAG}$", re.MULTILINE)
_ANY_TAG = re.compile(_TAG)
_ADVICE = (
    "No call was made. A call is <tool_call><function=NAME><parameter=NAME>VALUE</parameter></function></tool_call>, "
    "with each tag on its own line. No line of a value may be one of these tags."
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


class QwenXml(CallFormat):
    """`<tool_call>`, `<function=lookup>`, `<parameter=place>`, the value and the closing tags, each on its own line."""

    name = "qwen_xml"

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = []
        for call in calls:
            lines += ["<tool_call>", f"<function={call.name}>"]
            for name, value in call.arguments.items():
                text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
                lines += [f"<parameter={name}>", text, "</parameter>"]
            lines += ["</function>", "</tool_call>"]
        return "\n".join(lines)

    def parse(self, reply: str, tools: Sequence[Tool]) -> ParsedReply:
        """Read the calls. A misplaced tag may be part of a value, so after one, no call in the reply is trusted."""
        first_tag = _ANY_TAG.search(reply)
        if "<function=" not in reply or not first_tag:
            return ParsedReply(reply)
        text, body = reply[: first_tag.start()], reply[first_tag.start() :]
        # A value may mention the tags within a line. Only if that reading fails, the model has left out line breaks.
        for delimiter in (_TAG_ON_ITS_OWN_LINE, _ANY_TAG):
            try:
                return ParsedReply(text, _read_calls(delimiter.split(body)))
            except _ParseError as error:
                problem = str(error)
        return ParsedReply(text, (self.unreadable(f"{problem}. {_ADVICE}"),))


def _read_calls(pieces: Sequence[str]) -> tuple[ToolCall, ...]:
    if pieces[0]:
        raise _ParseError("the first tag shares its line")
    reader, calls = _TagReader(pieces[1:]), []
    while not reader.at_end():
        calls.append(_read_call(reader))
    return tuple(calls)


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
    if _ANY_TAG.search(reader.expect("</tool_call>", allow_text=True)[1]):
        raise _ParseError("a tag follows the call")
    return ToolCall(name, arguments)
