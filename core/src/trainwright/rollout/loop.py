"""The rollout loop, in which the small model attempts one item. Validation, training and evaluation all use it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .dialects import ANSWER, DIALECTS, DialectName
from .messages import Message, Policy, ToolCall, Turn
from .tools import Tool, clip_text

MAX_CALLS_A_TURN = 16

Solution = tuple[Sequence[tuple[str, Mapping[str, Any]]], str | None]
"""The calls that solve an item, each as a tool's name and its arguments, and then the answer."""

CallTool = Callable[[str, dict[str, Any]], Awaitable[str]]
"""Runs the named tool and returns its reply. It raises ToolError for a failure that the model should be told about."""


class ToolError(Exception):
    """A tool call failed. The message becomes the tool's reply."""

    @property
    def reply(self) -> str:
        """The text that the model is shown."""
        return f"error: {clip_text(str(self))}"


@dataclass(frozen=True)
class Call:
    """A tool call that was made. `result` is what the model was shown, even if the call failed."""

    name: str
    arguments: dict[str, Any]
    result: str
    error: str | None = None


@dataclass(frozen=True)
class Example:
    """An item with the calls and the answer that solve it."""

    prompt: str
    calls: tuple[Call, ...]
    answer: str


@dataclass(frozen=True)
class Rules:
    """What all rollouts of one model on one task have in common. Only the compact dialect shows the `example`."""

    system: str
    tools: tuple[Tool, ...]
    dialect: DialectName
    max_turns: int
    example: Example | None = None


@dataclass(frozen=True)
class Rollout:
    """One attempt at one item. Its `stop_reason` is answer, no_answer, max_turns, max_tokens or context."""

    answer: str | None
    stop_reason: str
    messages: tuple[Message, ...] = ()
    calls: tuple[Call, ...] = ()
    turns: tuple[Turn, ...] = field(default=(), repr=False)

    def as_json(self) -> dict[str, Any]:
        """Return the rollout as it is written to a transcript file, without its tokens."""
        return {
            "answer": self.answer,
            "stop_reason": self.stop_reason,
            "messages": list(self.messages),
            "calls": [asdict(call) for call in self.calls],
        }


async def roll_out(policy: Policy, prompt: str, call_tool: CallTool, rules: Rules) -> Rollout:
    """Let a policy use tools until it answers or runs out of turns."""
    dialect = DIALECTS[rules.dialect]
    compact = rules.dialect == "compact"
    tools = (*rules.tools, ANSWER) if compact else rules.tools
    system: Message = {"role": "system", "content": dialect.system(rules.system, tools)}
    example = _example_messages(rules.example, tools) if compact and rules.example else []
    messages: list[Message] = [{"role": "user", "content": prompt}]
    calls: list[Call] = []
    turns: list[Turn] = []

    def finish(answer: str | None, reason: str) -> Rollout:
        # The worked example is left out, so that a rubric sees only what the policy did.
        return Rollout(answer, reason, (system, *messages), tuple(calls), tuple(turns))

    for number in range(rules.max_turns):
        turn = await policy.act([system, *example, *messages], dialect.offered(tools))
        if turn.stop_reason == "context" and not turn.text:
            return finish(None, "context")
        turn = dialect.read(turn, tools, number)
        turns.append(turn)
        messages.append(dialect.said(turn))
        # A compact call is complete once its line has ended, even if the rest of the reply was cut off.
        if turn.stop_reason != "stop" and not (compact and turn.calls):
            return finish(None, "max_tokens" if turn.stop_reason == "length" else "context")
        if not turn.calls:
            if compact or not turn.text:
                return finish(None, "no_answer")
            return finish(turn.text, "answer")
        if compact and turn.calls[0].name == ANSWER.name:
            return finish(str(turn.calls[0].arguments.get("value", "")), "answer")
        for index, request in enumerate(turn.calls):
            call = await perform_call(request, index, tools, call_tool)
            calls.append(call)
            messages.append(dialect.result(request, call.result))
    return finish(None, "max_turns")


async def perform_call(request: ToolCall, index: int, tools: Sequence[Tool], call_tool: CallTool) -> Call:
    """Check and run the call at `index` in a turn. A failure becomes the call's result, and is not raised."""
    arguments = dict(request.arguments)
    try:
        arguments = _checked_arguments(request, index, tools)
        return Call(request.name, arguments, await call_tool(request.name, arguments))
    except ToolError as error:
        return Call(request.name, arguments, error.reply, clip_text(str(error)))


def _checked_arguments(request: ToolCall, index: int, tools: Sequence[Tool]) -> dict[str, Any]:
    by_name = {tool.name: tool for tool in tools}
    if index >= MAX_CALLS_A_TURN:
        raise ToolError(f"at most {MAX_CALLS_A_TURN} calls a turn")
    if request.error:
        raise ToolError(request.error)
    if request.name not in by_name:
        raise ToolError(f"there is no tool {request.name[:40]}; use {', '.join(by_name)}")
    try:
        return by_name[request.name].bind(request.arguments)
    except ValueError as mismatch:
        raise ToolError(str(mismatch)) from None


def _example_messages(example: Example, tools: Sequence[Tool]) -> list[Message]:
    compact = DIALECTS["compact"]
    messages: list[Message] = [{"role": "user", "content": example.prompt}]
    for call in example.calls:
        request = ToolCall(call.name, call.arguments)
        messages += [compact.said(Turn(compact.write(request, tools))), compact.result(request, call.result)]
    answer = ToolCall(ANSWER.name, {"value": example.answer})
    return [*messages, compact.said(Turn(compact.write(answer, tools)))]


class Replay:
    """A policy that plays a known solution, with one call in each turn."""

    def __init__(self, solution: Solution, dialect: DialectName) -> None:
        calls, answer = solution
        turns = [Turn(calls=(ToolCall(name, arguments),)) for name, arguments in calls]
        if answer is not None and dialect == "compact":
            turns.append(Turn(calls=(ToolCall(ANSWER.name, {"value": answer}),)))
        elif answer is not None:
            turns.append(Turn(answer))
        self._turns = iter(turns)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        return next(self._turns, Turn())
