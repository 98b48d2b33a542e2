"""The rollout loop, in which the small model attempts one item. Validation, training and evaluation all use it."""

from __future__ import annotations

import difflib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .call_formats import without_thinking
from .dialects import ANSWER, DIALECTS, DialectName
from .messages import Chooser, Message, Policy, ToolCall, Turn
from .tools import Tool, clip_text

MAX_CALLS_A_TURN = 16
EARLIER_MESSAGES = "earlier_messages"
"""The key of an item's chat messages before its prompt. If the first is a system message, it replaces the task's."""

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
    plain: bool = False
    """Whether the model's first reply is its answer. It is then shown no tools, call format or worked example."""
    choices: tuple[str, ...] = ()
    """The only answers that are allowed, if there is such a list."""

    def as_json(self) -> dict[str, Any]:
        """Return the rules for a hash. `plain` and `choices` are left out if unused, so that stored keys stay valid."""
        return {name: value for name, value in asdict(self).items() if value or name not in ("plain", "choices")}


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


def tools_of(rules: Rules) -> tuple[Tool, ...]:
    """Return the tools that a model may call. In the compact dialect, it also gives its answer through a tool."""
    return (*rules.tools, ANSWER) if rules.dialect == "compact" and not rules.plain else rules.tools


def opening_messages(rules: Rules, earlier: Sequence[Message]) -> tuple[list[Message], list[Message], list[Message]]:
    """Return the three parts that precede a prompt: the system message, the worked example and the earlier turns."""
    text, turns = rules.system, list(earlier)
    if turns and turns[0]["role"] == "system":
        text = turns.pop(0)["content"]
    if rules.plain:
        return [{"role": "system", "content": text}] if text else [], [], turns
    tools = tools_of(rules)
    example = _example_messages(rules.example, tools) if rules.dialect == "compact" and rules.example else []
    return [{"role": "system", "content": DIALECTS[rules.dialect].system(text, tools)}], example, turns


async def roll_out(
    policy: Policy, prompt: str, call_tool: CallTool, rules: Rules, earlier: Sequence[Message] = ()
) -> Rollout:
    """Let a policy use tools until it answers or runs out of turns. `earlier` holds the messages before the prompt."""
    system, example, messages = opening_messages(rules, earlier)
    messages.append({"role": "user", "content": prompt})
    if rules.plain:
        return await _answer_directly(policy, [*system, *messages], rules.choices)
    dialect = DIALECTS[rules.dialect]
    compact = rules.dialect == "compact"
    tools = tools_of(rules)
    calls: list[Call] = []
    turns: list[Turn] = []

    def finish(answer: str | None, reason: str) -> Rollout:
        if answer and rules.choices:
            answer = _closest_choice(answer, rules.choices)
        # The worked example is left out, so that a rubric sees only what the policy did.
        return Rollout(answer, reason, (*system, *messages), tuple(calls), tuple(turns))

    for number in range(rules.max_turns):
        turn = await policy.act([*system, *example, *messages], dialect.offered(tools))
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


async def _answer_directly(policy: Policy, messages: Sequence[Message], choices: Sequence[str]) -> Rollout:
    if choices and isinstance(policy, Chooser):
        turn = await policy.choose(messages, choices)
    else:
        turn = await policy.act(messages, ())
    if turn.stop_reason == "context" and not turn.text:
        return Rollout(None, "context", tuple(messages))
    text = without_thinking(turn.text)
    answer, reason = None, "no_answer"
    if text and choices:
        answer, reason = _closest_choice(text, choices), "answer"
    elif turn.stop_reason != "stop":
        reason = "max_tokens" if turn.stop_reason == "length" else "context"
    elif text:
        answer, reason = text, "answer"
    return Rollout(answer, reason, (*messages, {"role": "assistant", "content": text}), turns=(turn,))


def _closest_choice(text: str, choices: Sequence[str]) -> str:
    """Return the choice that is spelt most like a reply, for a policy that could not be restricted to the choices."""
    if text in choices:
        return text
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, choice.casefold(), text.casefold()).ratio())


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

    def __init__(self, solution: Solution, rules: Rules) -> None:
        calls, answer = solution
        turns = [Turn(calls=(ToolCall(name, arguments),)) for name, arguments in calls]
        if answer is not None and ANSWER in tools_of(rules):
            turns.append(Turn(calls=(ToolCall(ANSWER.name, {"value": answer}),)))
        elif answer is not None:
            turns.append(Turn(answer))
        self._turns = iter(turns)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        return next(self._turns, Turn())
