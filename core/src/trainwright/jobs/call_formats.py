"""Lets a model whose call format is not the default take part in rollouts.

The rollout loop reads and writes only the default format. The policies and demonstrations of other models are
translated here, so that every trainer and evaluator supports every format.
"""

from collections.abc import Sequence
from dataclasses import replace

from trainwright.registry import Registry
from trainwright.rollout.call_formats import CallFormat, QwenJson, is_unreadable, parse_reply
from trainwright.rollout.demonstrations import Demonstration, Exchange
from trainwright.rollout.environment import EnvironmentFault
from trainwright.rollout.messages import Chooser, Message, Policy, ToolCall, Turn
from trainwright.rollout.tools import Tool
from trainwright.tasks.task import Model


def call_format_of(model: Model, registry: Registry) -> CallFormat:
    """Return the format in which a model writes its calls. Raises ConfigError if that plugin is not installed."""
    call_format: CallFormat = registry.get("call_format", model.call_format)()
    return call_format


def with_call_format(policy: Policy, call_format: CallFormat) -> Policy:
    """Return a policy whose turns already have the calls that their text makes in this format."""
    if call_format.name == QwenJson.name:
        return policy
    return (_ParsingChooser if isinstance(policy, Chooser) else _ParsingPolicy)(policy, call_format)


class _ParsingPolicy:
    def __init__(self, policy: Policy, call_format: CallFormat) -> None:
        self._policy = policy
        self._call_format = call_format

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        turn = await self._policy.act(messages, tools)
        if turn.calls or not tools:
            return turn
        parsed = parse_reply(turn.text, [self._call_format], tools)
        return replace(turn, text=parsed.text, calls=tuple(call for call in parsed.calls if not is_unreadable(call)))


class _ParsingChooser(_ParsingPolicy):
    async def choose(self, messages: Sequence[Message], choices: Sequence[str]) -> Turn:
        assert isinstance(self._policy, Chooser)
        return await self._policy.choose(messages, choices)


def translate_demonstration(demonstration: Demonstration, call_format: CallFormat) -> Demonstration:
    """Rewrite the calls of a demonstration in a format. Raises EnvironmentFault if the format cannot hold them."""
    if call_format.name == QwenJson.name:
        return demonstration
    return replace(demonstration, exchanges=tuple(_translate(each, call_format) for each in demonstration.exchanges))


def _translate(exchange: Exchange, call_format: CallFormat) -> Exchange:
    calls = QwenJson().parse(exchange.reply, exchange.tools).calls
    if not exchange.tools or not calls or any(call.error for call in calls):
        return exchange
    reply = call_format.write(calls)
    if _as_bound(call_format.parse(reply, exchange.tools).calls, exchange.tools) != _as_bound(calls, exchange.tools):
        message = f"the model's call format, {call_format.name}, cannot hold this turn's call of {calls[0].name}"
        raise EnvironmentFault("demonstrations", f"{message}: make one call a turn, without the format's own tags")
    return replace(exchange, reply=reply)


def _as_bound(calls: Sequence[ToolCall], tools: Sequence[Tool]) -> object:
    by_name = {tool.name: tool for tool in tools}
    try:
        return [(call.name, by_name[call.name].bind(call.arguments)) for call in calls]
    except (KeyError, ValueError):
        return None
