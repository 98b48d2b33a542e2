"""Turns a conversation into tokens. Each message is tokenised once, and later messages are only appended."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from trainwright.chat_template import PLACEHOLDER, ChatTemplate
from trainwright.errors import InfrastructureFault
from trainwright.rollout.demonstrations import Demonstration
from trainwright.rollout.messages import Message, StopReason, Turn
from trainwright.rollout.tools import Tool


class Transcript:
    """The tokens of one conversation, under a Hugging Face tokenizer and its corrected `ChatTemplate`.

    `ends` is the `eos_token_id` of the model's generation config: further tokens that end a reply.
    """

    def __init__(self, tokenizer: Any, ends: int | Iterable[int] | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = template = ChatTemplate.of(tokenizer)
        self.end = template.end_token
        """The token with which the model should end a reply."""
        other_ends = [ends] if isinstance(ends, int) else ends or ()
        self.stop = frozenset([self.end, *template.stop_tokens, tokenizer.eos_token_id, *other_ends]) - {None}
        """The tokens at which sampling stops."""
        self.turns: list[Turn] = []
        self._previous_messages: list[Message] = []
        self._wrote_end_text = False

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[int, ...]:
        """Return the prompt of the next turn: the tokens so far, followed by those of the new messages.

        Raises InfrastructureFault if there are tools and the chat template does not show them.
        """
        previous, self._previous_messages = self._previous_messages, list(messages)
        continues = len(messages) > len(previous) and list(messages[: len(previous)]) == previous
        if self.turns and continues:
            # The message after `previous` is the model's own reply, whose tokens are known already.
            return self._extend(self.turns[-1], messages[len(previous)], messages[len(previous) + 1 :], tools)
        text = self._template.render(messages, tools)
        if tools and text == self._template.render(messages):
            raise InfrastructureFault('this model\'s chat template ignores tools: give it dialect = "compact"')
        return tuple(self.encode(text))

    def record(self, prompt: Sequence[int], sampled: Sequence[int], logprobs: Sequence[float], *, full: bool) -> Turn:
        """Store and return the turn that the sampled tokens make.

        `full` says that the room left in the context, and not the limit on a reply's tokens, bounded the reply.
        """
        stop_reason: StopReason = "context" if full else "length"
        if sampled[-1] in self.stop:
            stop_reason = "stop"
        text = self._decode(sampled[:-1] if stop_reason == "stop" else sampled)
        end_text = self._template.end_text
        self._wrote_end_text = bool(end_text) and end_text in text
        if self._wrote_end_text:  # Sampling stops only at tokens, so the model has gone on past the end of its turn.
            count = bisect.bisect(range(len(sampled)), False, key=lambda n: end_text in self._decode(sampled[:n]))
            text, sampled, logprobs, stop_reason = (
                text.partition(end_text)[0],
                sampled[:count],
                logprobs[:count],
                "stop",
            )
        self.turns.append(Turn(text, (), stop_reason, tuple(prompt), tuple(sampled), tuple(logprobs)))
        return self.turns[-1]

    def replay(self, demonstration: Demonstration) -> list[Turn]:
        """Record a demonstration as if the model had sampled its replies, and return the turns with their tokens."""
        exchanges = demonstration.exchanges
        for exchange, following in itertools.zip_longest(exchanges, exchanges[1:]):
            makes_calls = following and following.messages[len(exchange.messages)].get("tool_calls")
            end = self._template.call_end_token if makes_calls else self.end
            prompt = self.prompt(exchange.messages, exchange.tools)
            self.turns.append(Turn(exchange.reply, prompt_ids=prompt, sampled_ids=(*self.encode(exchange.reply), end)))
        return self.turns

    def encode(self, text: str) -> list[int]:
        """Tokenise text without adding special tokens."""
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _extend(self, last: Turn, reply: Message, later: Sequence[Message], tools: Sequence[Tool]) -> tuple[int, ...]:
        added = self._tokens_after(reply, later, tools)
        if added and added[0] in self.stop and last.sampled_ids[-1] in self.stop:
            added = added[1:]  # The model has already written the token that ends its turn.
        return (*last.prompt_ids, *last.sampled_ids, *added)

    def _tokens_after(self, reply: Message, later: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """Return the tokens from the end of a reply to the start of the next.

        A chat template may rewrite earlier turns, so the later messages are rendered after a placeholder exchange.
        """
        if reply.get("tool_calls"):  # Some templates show a tool's result only if they find its call.
            tokens = self.encode(self._template.text_after_calls(reply, later, tools))
            ends = [index for index, token in enumerate(tokens) if token in self.stop]
            if ends:
                return tokens[ends[0] :]
        placeholder = [{"role": "user", "content": "."}, {"role": "assistant", "content": PLACEHOLDER}]
        text = self._template.render([*placeholder, *later], tools).partition(PLACEHOLDER)[2]
        if self._wrote_end_text:
            text = text.removeprefix(self._template.end_text)
        return self.encode(text)

    def _decode(self, tokens: Sequence[int]) -> str:
        # Some tokenizers would otherwise remove the space before punctuation, which changes answers and arguments.
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
