"""Turns an environment's solved items and written conversations into examples for supervised training.

A demonstration is recorded from the same rollout loop that evaluates a model, so that it shows the model exactly what
the evaluation will show it.
"""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .call_formats import parse_call
from .dialects import ANSWER, DIALECTS
from .digest import derive_seed
from .environment import Environment, EnvironmentFault
from .loop import EARLIER_MESSAGES, Rules, Solution, opening_messages, roll_out, tools_of
from .messages import Message, ToolCall, Turn
from .plan import Plan
from .tools import Tool


@dataclass(frozen=True)
class Exchange:
    """One turn of a demonstration: what a policy would be given, and the text that it should reply with."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    reply: str


@dataclass(frozen=True)
class Demonstration:
    """An item, and the turns of a model that gets it right. Only the replies carry loss."""

    item: dict[str, Any]
    exchanges: tuple[Exchange, ...]


class Demonstrations:
    """Reads the demonstrations of one stage. Steps may be skipped, but they must be asked for in ascending order."""

    def __init__(self, environment: Environment, plan: Plan) -> None:
        self._environment = environment
        self._plan = plan
        self._stream = self._endless_passes()
        self._position = 0

    async def batch(self, step: int) -> list[Demonstration]:
        """Return the demonstrations of a step. Steps count from 0."""
        first = step * self._plan.groups
        items = [await self._item(index) for index in range(first, first + self._plan.groups)]
        return [await demonstrate(self._environment, item, self._plan.rules) for item in items]

    async def _item(self, index: int) -> dict[str, Any]:
        if not self._environment.has_demonstrations:
            return await self._plan.item(self._environment, index)
        if index < self._position:
            raise ValueError("the steps of a stage must be read in ascending order")
        for _ in range(self._position, index):
            await anext(self._stream)
        self._position = index + 1
        return await anext(self._stream)

    async def _endless_passes(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the environment's demonstrations, and start again with a new seed whenever they run out."""
        for epoch in itertools.count():
            is_empty = True
            async for item in self._environment.demonstrations(derive_seed(self._plan.seed, "epoch", epoch)):
                is_empty = False
                yield item
            if is_empty:
                line = self._environment.lines.get("demonstrations")
                raise EnvironmentFault("demonstrations", "demonstrations(rng) yields nothing", line)


async def demonstrate(environment: Environment, item: dict[str, Any], rules: Rules) -> Demonstration:
    """Return the demonstration of an item, or of a conversation under "messages". Raises EnvironmentFault."""
    if "prompt" not in item:
        return _from_messages(item["messages"], rules)
    calls, answer = await _solution(environment, item, rules)
    replies = [_call_text(ToolCall(name, arguments), rules) for name, arguments in calls]
    if answer is not None:
        replies.append(_answer_text(answer, rules))
    line = environment.lines.get("solve")
    if not replies or (calls and rules.plain):
        raise EnvironmentFault("solve", "solve must give an answer, or calls of the task's own tools", line)

    teacher = _Teacher(replies)
    state = await environment.start_rollout(item)
    rules = replace(rules, max_turns=len(replies))
    rollout = await roll_out(teacher, item["prompt"], state.call_tool, rules, item.get(EARLIER_MESSAGES, ()))
    await state.discard()
    if failed := next((call for call in rollout.calls if call.error), None):
        line = state.raised[0].line if state.raised else line
        raise EnvironmentFault("tool_failed", f"a call of {failed.name} from solve failed: {failed.error}", line)
    return Demonstration(item, tuple(teacher.exchanges))


async def _solution(environment: Environment, item: Mapping[str, Any], rules: Rules) -> Solution:
    if environment.has_solve:
        return await environment.solve(item)
    if rules.tools:
        raise EnvironmentFault("solve", "this task has tools, so define solve(task) to show the model how to use them")
    if "answer" not in item:
        raise EnvironmentFault("solve", "an item has no answer to demonstrate: give it one, or define solve")
    return [], str(item["answer"])


class _Teacher:
    """A policy that gives known replies, and records what it was shown before each."""

    def __init__(self, replies: Sequence[str]) -> None:
        self._replies = iter(replies)
        self.exchanges: list[Exchange] = []

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        reply = next(self._replies)
        self.exchanges.append(Exchange(tuple(messages), tuple(tools), reply))
        return Turn(reply)


def _from_messages(written: Sequence[Message], rules: Rules) -> Demonstration:
    """Rewrite a conversation in OpenAI's chat format in the model's own tool-call format. No tool is run."""
    dialect, tools = DIALECTS[rules.dialect], tools_of(rules)
    own_system = [message for message in written[:1] if message["role"] == "system"]
    system, example, _ = opening_messages(rules, own_system)
    messages = [*system, *example]
    exchanges: list[Exchange] = []
    unanswered: list[ToolCall] = []
    for message in written[len(own_system) :]:
        if message["role"] == "assistant":
            reply = _reply_text(message, rules)
            exchanges.append(Exchange(tuple(messages), tuple(dialect.offered(tools)), reply))
            turn = Turn(reply) if rules.plain else dialect.read(Turn(reply), tools, len(exchanges) - 1)
            messages.append(dialect.said(turn))
            unanswered = list(turn.calls)
        elif message["role"] == "tool" and unanswered:
            messages.append(dialect.result(unanswered.pop(0), message["content"]))
        elif message["role"] == "user":
            messages.append({"role": "user", "content": message["content"]})
        else:
            raise EnvironmentFault("demonstrations", f"a {message['role']} message is out of place")
    prompt = next(message["content"] for message in written if message["role"] == "user")
    return Demonstration({"prompt": prompt, "answer": written[-1].get("content") or ""}, tuple(exchanges))


def _reply_text(message: Message, rules: Rules) -> str:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [parse_call(function["name"], function.get("arguments")) for function in functions]
    for call in calls:
        if call.error or call.name not in [tool.name for tool in rules.tools]:
            reason = call.error or "the evaluation has no such tool"
            raise EnvironmentFault("demonstrations", f"a message calls {call.name[:40]}, but {reason}")
    if len(calls) > 1 and rules.dialect == "compact":
        raise EnvironmentFault("demonstrations", "this model makes one call a turn: give each call its own message")
    if calls:
        return "\n".join(_call_text(call, rules) for call in calls)
    text: str = message["content"]
    # The author may have written the model's own format already, as in "answer(72)".
    written_calls = DIALECTS[rules.dialect].read(Turn(text), tools_of(rules), 0).calls
    if any(call.name == tool.name for call in written_calls for tool in tools_of(rules)):
        return text
    return _answer_text(text, rules)


def _call_text(call: ToolCall, rules: Rules) -> str:
    return DIALECTS[rules.dialect].write(call, tools_of(rules))


def _answer_text(answer: str, rules: Rules) -> str:
    if ANSWER in tools_of(rules):
        return _call_text(ToolCall(ANSWER.name, {"value": answer}), rules)
    return answer
