"""Finds a model's call format, by having its own chat template write a call and seeing which format reads it back."""

import json
from collections.abc import Sequence
from os.path import commonprefix

from trainwright import CallFormat, ChatTemplate, InfrastructureFault, Message, Parameter, Tool

_TOOL = Tool("count_stock", "Count what is in a place.", (Parameter("place", "str"), Parameter("shelves", "int")))
_ARGUMENTS = {"place": "Zürich, north hall", "shelves": 3}
_RESULT = "There are 7291 boxes."
_OPENING: list[Message] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "How many?"}]
_FUNCTION = {"name": _TOOL.name, "arguments": json.dumps(_ARGUMENTS)}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call_0_0", "type": "function", "function": _FUNCTION}],
}


def offers_tools(template: ChatTemplate) -> bool:
    """Return whether the template shows a model the tools that it is given."""
    try:
        return _TOOL.name in template.render(_OPENING, [_TOOL])
    except InfrastructureFault:
        return False


def find_call_format(template: ChatTemplate, call_formats: Sequence[CallFormat]) -> CallFormat | None:
    """Return the format that reads the template's calls, or None. The template must also show tools and results."""
    answered = [*_OPENING, _CALL, {"role": "tool", "tool_call_id": "call_0_0", "content": _RESULT}]
    try:
        prompt = template.render(_OPENING, [_TOOL])
        with_call = template.render([*_OPENING, _CALL], [_TOOL], for_reply=False)
        if not offers_tools(template) or _RESULT not in template.render(answered, [_TOOL]):
            return None
    except InfrastructureFault:
        return None
    # The prompt may end with an empty thinking block that the finished turn lacks. Both then go on with "<".
    shared = commonprefix([prompt, with_call])  # noqa: RUF071 - These are not paths.
    start = len(shared) if shared == prompt else max(shared.rfind("\n"), shared.rfind(">")) + 1
    return next((each for each in call_formats if _reads_the_call(each, with_call[start:])), None)


def _reads_the_call(call_format: CallFormat, reply: str) -> bool:
    calls = call_format.parse(reply, [_TOOL]).calls
    try:
        return [(call.name, _TOOL.bind(call.arguments)) for call in calls] == [(_TOOL.name, _ARGUMENTS)]
    except ValueError:
        return False
