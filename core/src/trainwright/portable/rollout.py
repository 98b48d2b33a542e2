"""The one rollout loop, which serves the probe, training and evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .dialects import ANSWER, DIALECTS, DialectName
from .tools import Tool, clean
from .turns import Message, Policy, ToolCall, Turn

MAX_CALLS_A_TURN = 16

Solution = tuple[Sequence[tuple[str, Mapping[str, Any]]], str | None]
"""The calls that solve a task, each a tool's name and its arguments, and then the answer."""

Invoke = Callable[[str, dict[str, Any]], str]
"""Runs a tool by name. It raises ToolError for what the model should be told."""


class ToolError(Exception):
    """A tool's failure, which becomes its reply."""

    @property
    def reply(self) -> str:
        return f"error: {clean(str(self))}"


@dataclass(frozen=True)
class Call:
    """A call as it went. `result` is what the model was shown, also after an error."""

    name: str
    arguments: dict[str, Any]
    result: str
    error: str | None = None


@dataclass(frozen=True)
class Example:
    """A solved task."""

    prompt: str
    calls: tuple[Call, ...]
    answer: str


@dataclass(frozen=True)
class Rules:
    """All that the rollouts of one task and model have in common."""

    system: str
    tools: tuple[Tool, ...]
    dialect: DialectName
    max_turns: int
    example: Example | None = None


@dataclass(frozen=True)
class Rollout:
    """One attempt at one task. It stops with answer, no_answer, max_turns, max_tokens or context."""

    answer: str | None
    stop_reason: str
    messages: tuple[Message, ...] = ()
    calls: tuple[Call, ...] = ()
    turns: tuple[Turn, ...] = field(default=(), repr=False)

    def as_json(self) -> dict[str, Any]:
        return {
            "answer": self.answer,
            "stop_reason": self.stop_reason,
            "messages": list(self.messages),
            "calls": [asdict(call) for call in self.calls],
        }


async def roll_out(policy: Policy, prompt: str, invoke: Invoke, rules: Rules) -> Rollout:
    """Let a policy use tools until it answers or runs out of turns."""
    dialect = DIALECTS[rules.dialect]
    compact = rules.dialect == "compact"
    tools = (*rules.tools, ANSWER) if compact else rules.tools
    system: Message = {"role": "system", "content": dialect.system(rules.system, tools)}
    example = _demonstrate(rules.example, tools) if compact and rules.example else []
    messages: list[Message] = [{"role": "user", "content": prompt}]
    calls: list[Call] = []
    turns: list[Turn] = []

    def finish(answer: str | None, reason: str) -> Rollout:
        # The worked example stays out, so that a rubric sees only what the policy did.
        return Rollout(answer, reason, (system, *messages), tuple(calls), tuple(turns))

    for number in range(rules.max_turns):
        turn = await policy.act([system, *example, *messages], dialect.offered(tools))
        if turn.stop_reason == "context" and not turn.text:
            return finish(None, "context")
        turn = dialect.read(turn, tools, number)
        turns.append(turn)
        messages.append(dialect.said(turn))
        if turn.stop_reason != "stop" and not (compact and turn.calls):
            return finish(None, "max_tokens" if turn.stop_reason == "length" else "context")
        if not turn.calls:
            answer = "" if compact else turn.text
            return finish(answer or None, "answer" if answer else "no_answer")
        if compact and turn.calls[0].name == ANSWER.name:
            return finish(str(turn.calls[0].arguments.get("value", "")), "answer")
        for request, call in zip(turn.calls, perform(turn.calls, tools, invoke), strict=True):
            calls.append(call)
            messages.append(dialect.result(request, call.result))
    return finish(None, "max_turns")


def perform(requests: Iterable[ToolCall], tools: Sequence[Tool], invoke: Invoke) -> Iterable[Call]:
    """Run one turn's calls, one each time that the caller asks for the next."""
    for index, request in enumerate(requests):
        arguments = dict(request.arguments)
        try:
            arguments = checked(request, index, tools)
            call = Call(request.name, arguments, invoke(request.name, arguments))
        except ToolError as error:
            call = Call(request.name, arguments, error.reply, clean(str(error)))
        yield call


def checked(request: ToolCall, index: int, tools: Sequence[Tool]) -> dict[str, Any]:
    """The arguments of a turn's nth call, converted. Raises ToolError if it cannot be made."""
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


def _demonstrate(example: Example, tools: Sequence[Tool]) -> list[Message]:
    compact = DIALECTS["compact"]
    messages: list[Message] = [{"role": "user", "content": example.prompt}]
    for call in example.calls:
        request = ToolCall(call.name, call.arguments)
        messages += [compact.said(Turn(compact.write(request, tools))), compact.result(request, call.result)]
    return [*messages, compact.said(Turn(compact.write(ToolCall(ANSWER.name, {"value": example.answer}), tools)))]


class Replay:
    """A policy that plays a solution, one call a turn."""

    def __init__(self, solution: Solution, dialect: DialectName) -> None:
        calls, answer = solution
        turns = [Turn(calls=(ToolCall(name, arguments),)) for name, arguments in calls]
        if answer is not None:
            compact = dialect == "compact"
            turns.append(Turn(calls=(ToolCall(ANSWER.name, {"value": answer}),)) if compact else Turn(answer))
        self._turns = iter(turns)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        return next(self._turns, Turn())
