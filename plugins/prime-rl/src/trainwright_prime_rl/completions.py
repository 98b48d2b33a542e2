"""A greedy policy that samples from an OpenAI-compatible completions endpoint.

The policy sends token ids, and leaves tool calls in the reply's text for Trainwright to parse. A chat endpoint would
render the earlier turns again, and vLLM's tool parser reads malformed calls differently from prime-rl's renderer.
Either would score the model on other prompts or rules than those it was trained on.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import openai

from trainwright import InfrastructureFault, Limits, Message, Policy, Tool, Transcript, Turn
from trainwright_prime_rl.transcripts import transcript_factory

_MAX_ALLOWED_TOKENS = 1024
"""One of vLLM's model runners refuses a longer list of allowed tokens."""

NextTokens = Mapping[tuple[int, ...], Sequence[int]]
"""The tokens that may follow each start of a choice. A complete choice has no entry."""


def policy_factory(
    client: openai.AsyncOpenAI, served_name: str, base_weights: Path, limits: Limits
) -> Callable[[], Policy]:
    """Load the base model's tokenizer, and return a function that makes a new policy for each conversation."""
    new_transcript = transcript_factory(base_weights)

    @functools.cache  # Every item of a task has the same choices.
    def tokenise_choices(choices: tuple[str, ...]) -> NextTokens:
        transcript = new_transcript()
        next_tokens = defaultdict(set)
        for choice in choices:
            tokens = (*transcript.encode(choice), transcript.end)
            for length, token in enumerate(tokens):
                next_tokens[tokens[:length]].add(token)
        return {start: sorted(allowed) for start, allowed in next_tokens.items()}

    def new_policy() -> Policy:
        return CompletionsPolicy(client, served_name, new_transcript(), limits, tokenise_choices)

    return new_policy


class CompletionsPolicy:
    """Plays one conversation with the model that the server knows as `served_name`."""

    def __init__(
        self,
        client: openai.AsyncOpenAI,
        served_name: str,
        transcript: Transcript,
        limits: Limits,
        tokenise_choices: Callable[[tuple[str, ...]], NextTokens],
    ) -> None:
        self._client = client
        self._served_name = served_name
        self._transcript = transcript
        self._limits = limits
        self._tokenise_choices = tokenise_choices

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        """Sample the model's next turn.

        Raises InfrastructureFault if the reply comes from another model, or if the server aborted it.
        """
        prompt = self._transcript.prompt(messages, tools)
        context_left = self._limits.context_tokens - len(prompt)
        if context_left < 1:
            return Turn(stop_reason="context")
        sampled = await self._complete(prompt, min(self._limits.max_tokens, context_left))
        return self._transcript.record(prompt, sampled, (), full=context_left < self._limits.max_tokens)

    async def choose(self, messages: Sequence[Message], choices: Sequence[str]) -> Turn:
        """Return the reply in which each token is the likeliest of those that lead to a choice.

        vLLM's own `choice` constraint also allows other tokenisations of a choice, so it can give another answer than
        the torch evaluator. This method makes one request wherever the choices differ.
        Raises InfrastructureFault as `act` does, and if the server ignores the restriction.
        """
        prompt = self._transcript.prompt(messages, ())
        context_left = self._limits.context_tokens - len(prompt)
        if context_left < 1:
            return Turn(stop_reason="context")
        next_tokens = self._tokenise_choices(tuple(choices))
        sampled: tuple[int, ...] = ()
        while sampled in next_tokens and len(sampled) < context_left:
            sampled += (await self._likeliest(prompt + sampled, next_tokens[sampled]),)
        # Only the context can cut a choice short.
        return self._transcript.record(prompt, sampled, (), full=True)

    async def _likeliest(self, prompt: Sequence[int], allowed: Sequence[int]) -> int:
        if len(allowed) == 1:
            return allowed[0]
        if len(allowed) > _MAX_ALLOWED_TOKENS:
            first = await self._likeliest(prompt, allowed[:_MAX_ALLOWED_TOKENS])
            return await self._likeliest(prompt, [first, *allowed[_MAX_ALLOWED_TOKENS:]])
        token, *_ = await self._complete(prompt, 1, allowed_token_ids=list(allowed))
        if token not in allowed:
            raise InfrastructureFault("the server ignored allowed_token_ids, so it cannot restrict a reply to choices")
        return token

    async def _complete(self, prompt: Sequence[int], max_tokens: int, **parameters: Any) -> list[int]:
        transcript = self._transcript
        request = {
            "model": self._served_name,
            "prompt": list(prompt),
            "max_tokens": max_tokens,
            "temperature": 0,
            "stop_token_ids": sorted(transcript.stop),
            "return_token_ids": True,
            **parameters,
        }
        # vLLM still serves this route, but the OpenAI SDK has deprecated its method for it.
        reply = await self._client.post("/completions", body=request, cast_to=openai.types.Completion)
        choice = reply.choices[0]
        if reply.model != self._served_name or choice.finish_reason not in ("stop", "length"):
            raise InfrastructureFault(
                f"the server's reply came from model {reply.model} and ended in {choice.finish_reason}; "
                f"expected a reply from {self._served_name} that ends in stop or length"
            )
        sampled = list(getattr(choice, "token_ids", None) or transcript.encode(choice.text))
        # A server can leave the stop token out of its reply, and the transcript needs it to close the turn.
        if not sampled or (choice.finish_reason == "stop" and sampled[-1] not in transcript.stop):
            sampled.append(transcript.end)
        return sampled
