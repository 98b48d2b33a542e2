"""Shows an agent what the small model sees: the messages before each item, and a tool's reply to a bad call."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from trainwright.rollout.dialects import DIALECTS
from trainwright.rollout.loop import Call, Rules, opening_messages, perform_call
from trainwright.rollout.messages import ToolCall
from trainwright.tasks.family import Family, evaluation_rules, tool_caller
from trainwright.tasks.task import Task

_NONSENSE = "?"


async def describe_model_view(family: Family, task: Task) -> str:
    """Return that section of the instructions. Its texts come from the code that runs the evaluation."""
    rules = await evaluation_rules(family, task, task.models[0])
    if rules.plain:
        return "The model is given the system prompt and the item's prompt. It sees no worked example and has no tools."
    paragraphs = []
    if names := _models_of_dialect(task, "compact"):
        system, example, _ = opening_messages(replace(rules, dialect="compact"), ())
        messages = "\n".join(f"[{message['role']}]\n{message['content']}" for message in (*system, *example))
        paragraphs.append(f"Before each item, {names} is given exactly these messages:\n\n{fenced(messages)}")
    if names := _models_of_dialect(task, "native"):
        paragraphs.append(f"The chat template gives {names} the system prompt and the tools, and no worked example.")
    if rules.tools and (call := await _failing_call(family, task, rules)):
        written = DIALECTS["compact"].write(ToolCall(call.name, call.arguments), rules.tools)
        paragraphs.append(
            "If a call is malformed or its tool raises, the model gets an error as the reply, and the rollout goes on:"
            f"\n\n{fenced(f'{written} -> {call.result}')}"
        )
    return "\n\n".join(paragraphs)


def fenced(text: str) -> str:
    """Return text as a Markdown code block, whose fence is longer than any in the text."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}\n{text}\n{fence}"


def _models_of_dialect(task: Task, dialect: str) -> str:
    return " or ".join(f"`{model.name}`" for model in task.models if model.dialect == dialect)


async def _failing_call(family: Family, task: Task, rules: Rules) -> Call | None:
    item = family.example(task.level)
    for request in _bad_calls(rules):
        call = await perform_call(request, 0, rules.tools, tool_caller(family, copy.deepcopy(item)))
        if call.error:
            return call
    return None


def _bad_calls(rules: Rules) -> Iterator[ToolCall]:
    """Yield calls that are likely to fail, starting with the one that would show an error of the family's own."""
    if rules.example and rules.example.calls:
        first = rules.example.calls[0]
        yield ToolCall(first.name, dict.fromkeys(first.arguments, _NONSENSE))
    yield from (ToolCall(tool.name) for tool in rules.tools if any(part.required for part in tool.parameters))
    yield ToolCall("unknown_tool")
