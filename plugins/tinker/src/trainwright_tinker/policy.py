"""The policy that samples the agent's turns from Tinker."""

import asyncio
import re
from collections.abc import Sequence

import tinker
from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs

from trainwright import Message, Tool, Turn, charge, check_budget
from trainwright_tinker.calls import SDK_ERRORS, as_infrastructure_fault, retrying_stalls
from trainwright_tinker.chat import TokenizedChat
from trainwright_tinker.config import Prices, TinkerConfig
from trainwright_tinker.journal import ReplayedReply

_CONTEXT_OVERFLOW = re.compile(r"context (window|length)", re.IGNORECASE)


class TinkerPolicy:
    """Samples the turns of one episode, and records the cost of each."""

    def __init__(self, completer: TokenCompleter, chat: TokenizedChat, config: TinkerConfig, prices: Prices) -> None:
        self._completer = completer
        self._chat = chat
        self._config = config
        self._prices = prices
        self.profile = config.profile()

    def max_cost(self, messages: Sequence[Message], tools: Sequence[Tool]) -> float | None:
        """Return the cost of a turn that fills the context, which no turn can exceed."""
        return self._prices.turn_cost(self._config.context_tokens, 0, self._config.max_tokens)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        """Return the agent's next turn. Raise InfrastructureFault if Tinker fails to sample."""
        prompt = self._chat.build_prompt(messages, tools)
        max_tokens = min(self._config.max_tokens, self._config.context_tokens - len(prompt))
        if max_tokens < 1:
            return Turn(stop_reason="context")
        with as_infrastructure_fault("sample"):
            sampled: TokensWithLogprobs | None = await retrying_stalls(self._config)(self._sample, prompt, max_tokens)
        if sampled is None:
            return Turn(stop_reason="context")
        if not isinstance(sampled, ReplayedReply):
            usd = self._prices.turn_cost(len(prompt), sampled.prompt_cache_hit_tokens, len(sampled.tokens))
            charge(len(prompt), len(sampled.tokens), usd)
        return self._chat.read_reply(prompt, sampled, limited_by_context=max_tokens < self._config.max_tokens)

    async def _sample(self, prompt: list[int], max_tokens: int) -> TokensWithLogprobs | None:
        """Make one request. Return None if the server finds the prompt too long."""
        check_budget()
        model_input = tinker.ModelInput.from_ints(prompt)
        try:
            return await self._completer(model_input, self._chat.stop_tokens, max_tokens=max_tokens)
        except (asyncio.CancelledError, TimeoutError, tinker.APIConnectionError):
            charge(0, 0, None)  # The request may have been billed, so its cost is recorded as unknown.
            raise
        except SDK_ERRORS as error:
            if _CONTEXT_OVERFLOW.search(str(error)):
                return None
            raise
