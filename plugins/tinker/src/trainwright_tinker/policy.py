"""The agent on Tinker, as a policy."""

import asyncio
import re
from collections.abc import Sequence

import tinker
from tinker_cookbook.completers import TokenCompleter

from trainwright import InfrastructureFault, Message, Tool, Turn, charge, check_budget
from trainwright_tinker.chat import Chat
from trainwright_tinker.config import Prices, TinkerConfig
from trainwright_tinker.journal import Recalled

FAILURES = (tinker.TinkerError, ValueError)
"""The SDK reports some of the server's refusals as a ValueError."""

_TOO_LONG = re.compile(r"context (window|length)", re.IGNORECASE)


class TinkerPolicy:
    def __init__(self, completer: TokenCompleter, chat: Chat, config: TinkerConfig, prices: Prices) -> None:
        self._completer, self._chat, self._config, self._prices = completer, chat, config, prices
        self.profile = config.profile()

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        prompt = self._chat.prompt(messages, tools)
        room = min(self._config.max_tokens, self._config.context_tokens - len(prompt))
        if room < 1:
            return Turn(stop_reason="context")
        check_budget()
        try:
            sampled = await self._completer(tinker.ModelInput.from_ints(prompt), self._chat.stop, max_tokens=room)
        except asyncio.CancelledError:
            charge(0, 0, None)  # It may have been billed.
            raise
        except FAILURES as error:
            if _TOO_LONG.search(str(error)):
                return Turn(stop_reason="context")
            raise InfrastructureFault(f"Tinker could not sample: {error}") from error
        count = len(sampled.tokens)
        usd = self._prices.of_turn(len(prompt), sampled.prompt_cache_hit_tokens, count)
        if not isinstance(sampled, Recalled):
            charge(len(prompt), count, usd)
        return self._chat.read(prompt, sampled, full=room < self._config.max_tokens)
