"""A policy that samples its replies from a Hugging Face model."""

import random
from collections.abc import Sequence

from trainwright import Message, Tool, Turn
from trainwright_torch.choices import TokenChoices
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.sampler import Sampler


class SampledPolicy:
    """Plays one conversation, and keeps its tokens and log-probabilities in `transcript`.

    `max_tokens` limits one reply, and `context_tokens` limits the whole conversation. A temperature of 0 is greedy.
    With `choices`, every reply is one of them.
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        temperature: float,
        max_tokens: int,
        context_tokens: int,
        seed: int = 0,
        choices: Sequence[str] = (),
    ) -> None:
        self.transcript = sampler.learner.new_transcript()
        self._sampler = sampler
        self._choices = choices
        self._rng = random.Random(seed)
        self._temperature = temperature
        self._max_tokens = max_tokens
        self._context_tokens = min(context_tokens, sampler.learner.max_positions)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        """Sample the next reply. If the context is full, return an empty turn whose stop reason is "context"."""
        if self._choices:
            return await self.choose(messages, self._choices)
        return await self._reply(self.transcript.prompt(messages, tools), self._max_tokens, None)

    async def choose(self, messages: Sequence[Message], choices: Sequence[str]) -> Turn:
        """Sample a reply in which every token leads to one of the choices."""
        tokens = self._sampler.token_choices(choices)
        return await self._reply(self.transcript.prompt(messages, ()), tokens.longest, tokens)

    async def _reply(self, prompt: Sequence[int], max_tokens: int, choices: TokenChoices | None) -> Turn:
        tokens_left = self._context_tokens - len(prompt)
        if tokens_left < 1:
            return Turn(stop_reason="context")
        request = CompletionRequest(
            prompt,
            max_tokens=min(max_tokens, tokens_left),
            temperature=self._temperature,
            stop_tokens=self.transcript.stop,
            rng=self._rng,
            choices=choices,
        )
        await self._sampler.complete(request)
        limited_by_context = tokens_left < max_tokens
        return self.transcript.record(prompt, request.tokens, request.logprobs, full=limited_by_context)
