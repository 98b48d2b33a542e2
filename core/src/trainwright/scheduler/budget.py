"""Records what an episode's agent spends, and stops the agent when a budget is used up."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from trainwright.errors import OverBudget
from trainwright.store.ledger import Ledger, Payer

_HOLD_SECONDS = 900
"""How long money is held for one call. The limit frees the money of a process that was killed during a call."""

_current_meter: ContextVar["AgentMeter | None"] = ContextVar("meter", default=None)


class EpisodeBudgetSpent(Exception):
    """The agent has used up its episode's budget. The episode is scored on what the agent has done so far."""


class AgentMeter:
    """Counts the tokens and dollars of one episode's agent."""

    def __init__(self, ledger: Ledger, payer: Payer) -> None:
        self._ledger = ledger
        self._payer = payer
        self._hold_name = f"call of {payer.episode}"
        self._last_call_usd = 0.0
        self.input_tokens, self.output_tokens = ledger.agent_tokens(payer.episode)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Send the calls of `charge` and `check_budget` inside the block to this meter."""
        token = _current_meter.set(self)
        try:
            yield
        finally:
            _current_meter.reset(token)
            self._ledger.release(self._hold_name)

    def charge(self, input_tokens: int, output_tokens: int, usd: float | None) -> None:
        self._ledger.add("agent", usd, self._payer, input_tokens=input_tokens, output_tokens=output_tokens)
        self._ledger.release(self._hold_name)
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self._last_call_usd = usd or self._last_call_usd

    def check(self, *, paying: bool = False) -> None:
        """Raise if the budget allows no further call, and otherwise hold as much money as the last call cost.

        The dollar caps apply only if the caller is `paying` or has paid before, so they never stop a free agent.
        """
        budget = self._payer.budget
        if self.input_tokens + self.output_tokens >= budget.episode_tokens:
            raise EpisodeBudgetSpent(f"budget.episode_tokens = {budget.episode_tokens} is used up")
        if not paying and not self._last_call_usd:
            return
        spent = sum(self._ledger.episode_kinds(self._payer.episode).values())
        if spent >= budget.episode_usd or spent + self._last_call_usd > budget.episode_usd + 1e-12:
            raise EpisodeBudgetSpent(f"budget.episode_usd = {budget.episode_usd:g} allows no further call")
        expected = self._last_call_usd or self._ledger.last_usd("agent")
        if cap := self._ledger.reserve(self._hold_name, expected, self._payer, seconds=_HOLD_SECONDS):
            raise OverBudget(f"{cap} allows no further call")


def charge(input_tokens: int, output_tokens: int, usd: float | None) -> None:
    """Record a call of an agent in the ledger. Call this from the policy's `act`. `usd` is None if it is unknown."""
    if meter := _current_meter.get():
        meter.charge(input_tokens, output_tokens, usd)


def check_budget() -> None:
    """End the agent's work if a budget is used up. Call this from the policy's `act`, before each paid request."""
    if meter := _current_meter.get():
        meter.check(paying=True)
