"""Turns a conversation into tokens. Each message is tokenised once, and later messages are only appended."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from trainwright.errors import InfrastructureFault
from trainwright.rollout.demonstrations import Demonstration
from trainwright.rollout.messages import Message, StopReason, Turn
from trainwright.rollout.tools import Tool

_PLACEHOLDER_REPLY = "\ue000reply\ue000"


class Transcript:
    """The tokens of one conversation, under a Hugging Face tokenizer.

    `ends` is the `eos_token_id` of the model's generation config: further tokens that end a reply.
    """

    def __init__(self, tokenizer: Any, ends: int | Iterable[int] | None = None) -> None:
        self._tokenizer = tokenizer
        self.end: int = tokenizer.eos_token_id
        other_ends = [ends] if isinstance(ends, int) else ends or ()
        self.stop = frozenset([self.end, *other_ends]) - {None}
        """The tokens at which sampling stops."""
        self.turns: list[Turn] = []
        self._previous_messages: list[Message] = []

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[int, ...]:
        """Return the prompt of the next turn: the tokens so far, followed by those of the new messages.

        Raises InfrastructureFault if there are tools and the chat template does not show them.
        """
        previous, self._previous_messages = self._previous_messages, list(messages)
        continues = len(messages) > len(previous) and list(messages[: len(previous)]) == previous
        if self.turns and continues:
            # The message after `previous` is the model's own reply, whose tokens are known already.
            return self._extend(self.turns[-1], messages[len(previous) + 1 :], tools)
        text = self._render(messages, tools)
        if tools and text == self._render(messages, ()):
            raise InfrastructureFault('this model\'s chat template ignores tools: give it dialect = "compact"')
        return tuple(self.encode(text))

    def record(self, prompt: Sequence[int], sampled: Sequence[int], logprobs: Sequence[float], *, full: bool) -> Turn:
        """Store and return the turn that the sampled tokens make.

        `full` says that the room left in the context, and not the limit on a reply's tokens, bounded the reply.
        """
        stop_reason: StopReason = "context" if full else "length"
        if sampled[-1] in self.stop:
            stop_reason = "stop"
        turn = Turn(
            text=self._tokenizer.decode(sampled[:-1] if stop_reason == "stop" else sampled),
            stop_reason=stop_reason,
            prompt_ids=tuple(prompt),
            sampled_ids=tuple(sampled),
            logprobs=tuple(logprobs),
        )
        self.turns.append(turn)
        return turn

    def replay(self, demonstration: Demonstration) -> list[Turn]:
        """Record a demonstration as if the model had sampled its replies, and return the turns with their tokens."""
        for exchange in demonstration.exchanges:
            prompt = self.prompt(exchange.messages, exchange.tools)
            self.record(prompt, [*self.encode(exchange.reply), self.end], (), full=False)
        return self.turns

    def encode(self, text: str) -> list[int]:
        """Tokenise text without adding special tokens."""
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _extend(self, last: Turn, new_messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[int, ...]:
        # A chat template may rewrite earlier turns, so the new messages are rendered after a placeholder exchange.
        placeholder = [{"role": "user", "content": "."}, {"role": "assistant", "content": _PLACEHOLDER_REPLY}]
        rendered = self._render([*placeholder, *new_messages], tools)
        added = self.encode(rendered.partition(_PLACEHOLDER_REPLY)[2])
        if added and added[0] in self.stop and last.sampled_ids[-1] in self.stop:
            added = added[1:]  # The model has already written the token that ends its turn.
        return (*last.prompt_ids, *last.sampled_ids, *added)

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                [_with_parsed_arguments(message) for message in messages],
                tools=[tool.schema() for tool in tools] or None,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        )


def _with_parsed_arguments(message: Message) -> Message:
    """Convert a message for a chat template, which takes a call's arguments as an object and not as JSON text."""
    calls: list[dict[str, Any]] = [
        {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
