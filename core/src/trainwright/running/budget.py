"""What an episode's policy spends, and when it must stop."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from trainwright.errors import OverBudget
from trainwright.store.ledger import Ledger, Payer

_HOLD_SECONDS = 900
"""So that a process that is killed during a call holds nothing for ever."""
_current: ContextVar["Meter | None"] = ContextVar("meter", default=None)


class EpisodeBudgetSpent(Exception):
    """The agent used up its own budget, and is scored as it stands."""


class Meter:
    def __init__(self, ledger: Ledger, payer: Payer) -> None:
        self._ledger, self._payer, self._hold = ledger, payer, f"call of {payer.episode}"
        self.input_tokens, self.output_tokens = ledger.agent_tokens(payer.episode)
        self._last_usd = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._ledger.release(self._hold)

    def charge(self, input_tokens: int, output_tokens: int, usd: float | None) -> None:
        self._ledger.add("agent", usd, self._payer, input_tokens=input_tokens, output_tokens=output_tokens)
        self._ledger.release(self._hold)
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self._last_usd = usd or self._last_usd

    def check(self, *, paying: bool = False) -> None:
        """The next call is taken to cost what the last did, and that is held. No dollar cap stops a free policy."""
        budget = self._payer.budget
        if self.input_tokens + self.output_tokens >= budget.episode_tokens:
            raise EpisodeBudgetSpent(f"budget.episode_tokens = {budget.episode_tokens} is used up")
        if paying or self._last_usd:
            spent = sum(self._ledger.episode_kinds(self._payer.episode).values())
            if spent >= budget.episode_usd or spent + self._last_usd > budget.episode_usd + 1e-12:
                raise EpisodeBudgetSpent(f"budget.episode_usd = {budget.episode_usd:g} allows no further call")
            expected = self._last_usd or self._ledger.last_usd("agent")
            if cap := self._ledger.reserve(self._hold, expected, self._payer, seconds=_HOLD_SECONDS):
                raise OverBudget(f"{cap} allows no further call")


def charge(input_tokens: int, output_tokens: int, usd: float | None) -> None:
    """From a policy's `act`: record a call in the ledger at once. `usd` is None if unknown."""
    if meter := _current.get():
        meter.charge(input_tokens, output_tokens, usd)


def check_budget() -> None:
    """From a policy's `act`, before each call that may cost money: ends the episode if a budget is used up."""
    if meter := _current.get():
        meter.check(paying=True)
