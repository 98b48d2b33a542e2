"""Reads tool calls in Qwen3.5's XML form, and keeps each value exactly as it was written.

The cookbook's parser strips a value's indentation and reads it as JSON if it can, which spoils a file. Here every value
stays text, and the engine converts it by the tool's schema.
"""

import re

from trainwright import ToolCall

_DELIMITER = re.compile(r"(</?tool_call>|<(?:function|parameter)=[^<>\n]*>|</function>|</parameter>)")
_ADVICE = (
    "No call was made. A call is <tool_call><function=NAME><parameter=NAME>VALUE</parameter></function></tool_call>, "
    "and a value cannot hold any of these tags: in code, join such a tag from two strings."
)


class _Unreadable(Exception):
    pass


def read_calls(reply: str) -> tuple[str, tuple[ToolCall, ...]]:
    """The text before the calls, and the calls.

    A tag that is out of place may belong to a value, and then no call around it can be trusted. So none is made, and
    the one that is returned has an error.
    """
    text, *rest = _DELIMITER.split(reply)
    tags = list(zip(rest[::2], rest[1::2], strict=True))[::-1]
    calls = []
    try:
        while tags:
            calls.append(_call(tags))
    except _Unreadable as error:
        return text, (ToolCall("invalid", error=f"{error}. {_ADVICE}"),)
    return text, tuple(calls)


def _call(tags: list[tuple[str, str]]) -> ToolCall:
    """Takes one call from the end of a reversed list of tags, each with the text that follows it."""

    def take(expected: str, *, holds_text: bool = False) -> tuple[str, str]:
        if not tags:
            raise _Unreadable(f"the reply ends where {expected} should come")
        tag, following = tags.pop()
        if not tag.startswith(expected):
            raise _Unreadable(f"{tag[:60]} stands where {expected} should")
        if following.strip() and not holds_text:
            raise _Unreadable(f"text follows {tag[:60]}")
        return tag[len(expected) : -1].strip(), following

    take("<tool_call>")
    name, arguments = take("<function=")[0], {}
    while tags and tags[-1][0].startswith("<parameter="):
        parameter, value = take("<parameter=", holds_text=True)
        take("</parameter>")
        if parameter in arguments:
            raise _Unreadable(f"{parameter[:60]} is given twice")
        arguments[parameter] = value.removeprefix("\n").removesuffix("\n")
    take("</function>")
    take("</tool_call>", holds_text=True)
    return ToolCall(name, arguments)
