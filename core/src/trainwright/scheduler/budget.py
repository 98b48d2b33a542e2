"""Records what an episode's agent spends, and stops the agent when a budget is used up.

Under a cap on the run or the home, a call starts only if the cap has room for the most that the calls in flight may
cost. Otherwise it waits for them. Only the last call to start can then pass the cap, however many episodes there are.
"""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from trainwright.config.schema import BudgetSettings
from trainwright.errors import OverBudget
from trainwright.log import get_logger
from trainwright.rollout.messages import Message, Policy, Turn
from trainwright.rollout.tools import Tool
from trainwright.store.calls import HOLD_SECONDS, OpenCall, hold_name
from trainwright.store.home import Home
from trainwright.store.ledger import Payer

_POLL_SECONDS = 0.02
_POLLS_BEFORE_A_WARNING = 3000
_SET_PRICES = (
    "Set the agent's prices, which for the openai agent are agent.usd_per_million_input and "
    "agent.usd_per_million_output, and 0 for a free endpoint. "
    'To go on regardless, set budget.unknown_costs = "allow"'
)

_current_meter: ContextVar["AgentMeter | None"] = ContextVar("meter", default=None)
log = get_logger("budget")


class EpisodeBudgetSpent(Exception):
    """The agent has used up its episode's budget. The episode is scored on what the agent has done so far."""


@dataclass
class AgentCosts:
    """What the episodes of one engine have learnt about the costs of one agent."""

    has_replied: bool = False
    pays: bool = False
    latest_usd: float = 0.0
    largest_usd: float = 0.0
    is_unaccountable: bool = False
    """Whether a call had no cost, and nothing from which to estimate one."""
    was_warned_about: bool = False
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Lets calls wait for room in the order in which they came."""


class AgentMeter:
    """Counts the tokens and dollars of one episode's agent."""

    def __init__(self, home: Home, payer: Payer, costs: AgentCosts) -> None:
        self._database, self._ledger, self._calls = home.database, home.ledger, home.calls
        self._payer = payer
        self._costs = costs
        self._hold_name = hold_name(payer.episode)
        self._last_call_usd = 0.0
        self._bound_usd: float | None = None
        """The policy's own limit on the cost of its current request."""
        self._call: OpenCall | None = None
        self._turn_usd = 0.0
        self._calls.book_lost()
        self.input_tokens, self.output_tokens = self._ledger.agent_tokens(payer.episode)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Send the calls of `charge` and `check_budget` inside the block to this meter."""
        token = _current_meter.set(self)
        try:
            yield
        finally:
            _current_meter.reset(token)
            self._close_call()

    async def take_turn(self, policy: Policy, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        """Let the policy act once the budgets have room. The dollar caps never stop an agent that is free."""
        self._check_costs_are_knowable(getattr(policy, "reports_costs", True))
        max_cost = getattr(policy, "max_cost", None)
        self._bound_usd = max_cost(messages, tools) if max_cost else None
        self._turn_usd = 0.0
        try:
            if self._is_capped and self._at_most_usd() != 0:
                await self._wait_for_room()
            self._check(paying=self._costs.largest_usd > 0)
            turn = await policy.act(messages, tools)
            self._costs.has_replied = True
            return turn
        finally:
            self._close_call()

    def admit_program(self) -> None:
        """Raise OverBudget if the caps do not allow starting a program whose cost cannot be known."""
        if self._must_know_costs:
            raise OverBudget(
                "the cost of the agent's program cannot be known, so no cap in dollars can be kept. "
                'To go on regardless, set budget.unknown_costs = "allow"'
            )
        if cap := self._ledger.refusal(self._hold_name, 0.0, self._payer):
            raise OverBudget(f"{cap} is used up, so the agent's program was not started")

    def before_request(self) -> None:
        self._costs.pays = True
        self._check(paying=True)
        self._save_call(sent=True)

    def charge(self, input_tokens: int, output_tokens: int, usd: float | None) -> None:
        costs = self._costs
        with self._database.transaction():
            self._ledger.add("agent", usd, self._payer, input_tokens=input_tokens, output_tokens=output_tokens)
            if usd is None:
                self._ledger.assume(self._assumed_usd, self._payer)
            if self._call:
                self._ledger.release(self._hold_name)
                self._save_call(sent=False)
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        if usd is None:
            self._turn_usd += self._assumed_usd
            costs.is_unaccountable |= not self._assumed_usd and self._bound_usd != 0
        elif usd:
            self._turn_usd += usd
            self._last_call_usd = costs.latest_usd = usd
            costs.largest_usd = max(costs.largest_usd, usd)
            costs.pays = True

    @property
    def _is_capped(self) -> bool:
        budget = self._payer.budget
        return budget.total_usd is not None or (budget.run_usd is not None and self._payer.run is not None)

    @property
    def _must_know_costs(self) -> bool:
        return self._is_capped and self._payer.budget.unknown_costs == "stop"

    @property
    def _expected_usd(self) -> float:
        return self._last_call_usd or self._costs.latest_usd or self._ledger.last_usd("agent")

    @property
    def _assumed_usd(self) -> float:
        """What a call counts as against the caps if its cost is not reported."""
        return self._bound_usd or self._costs.largest_usd

    @property
    def _episode_usd(self) -> float:
        episode = self._payer.episode
        return sum(self._ledger.episode_kinds(episode).values()) + self._ledger.assumed_usd(episode)

    def _at_most_usd(self) -> float | None:
        """Return the most that the coming call may cost, or None if nothing is known about that yet."""
        costs = self._costs
        if self._bound_usd is not None:
            return max(self._bound_usd, costs.largest_usd)
        if not costs.has_replied:
            return None
        if not costs.pays or costs.is_unaccountable:
            return 0.0
        return max(2 * costs.largest_usd, self._payer.budget.episode_usd - self._episode_usd)

    def _check_costs_are_knowable(self, reports_costs: bool | None) -> None:
        if reports_costs is False and self._must_know_costs:
            raise OverBudget(f"the agent's costs cannot be known, so no cap in dollars can be kept. {_SET_PRICES}")
        is_set = self._is_capped or self._payer.budget.episode_usd != BudgetSettings().episode_usd
        if not reports_costs and is_set and not self._costs.was_warned_about:
            self._costs.was_warned_about = True
            cause = f"the agent has no prices, and may not report its costs. {_SET_PRICES}"
            log.warning("the dollar budgets hold only if the cost of each call is known", cause=cause)

    async def _wait_for_room(self) -> None:
        async with self._costs.queue:
            polls = 0
            while not self._try_to_open_call():
                polls += 1
                if polls == _POLLS_BEFORE_A_WARNING:
                    pids = sorted({call.pid for call in self._calls.others(self._payer.episode)})
                    cause = f"the cap has no room for another until those of the processes {pids} have ended"
                    log.warning("the agent's call is waiting", cause=cause)
                await asyncio.sleep(_POLL_SECONDS)

    def _try_to_open_call(self) -> bool:
        if self._is_blocked_by_others():  # This first look needs no write lock.
            return False
        with self._database.transaction():
            if self._is_blocked_by_others():
                return False
            self._call = OpenCall(payer=self._payer, at_most_usd=self._at_most_usd())
            self._calls.save(self._call)
            return True

    def _is_blocked_by_others(self) -> str | None:
        """Return the cap that the next request could pass only together with the other calls in flight."""
        others = self._calls.others(self._payer.episode)
        at_most = sum(math.inf if call.at_most_usd is None else call.at_most_usd for call in others)
        if not at_most:
            return None
        return self._ledger.refusal(self._hold_name, self._expected_usd + at_most, self._payer)

    def _check(self, *, paying: bool) -> None:
        """Raise if a budget allows no further request, and otherwise hold as much money as the last one cost."""
        budget = self._payer.budget
        if self.input_tokens + self.output_tokens >= budget.episode_tokens:
            raise EpisodeBudgetSpent(f"budget.episode_tokens = {budget.episode_tokens} is used up")
        if not paying:
            return
        if self._costs.is_unaccountable and self._must_know_costs:
            raise OverBudget(f"the cost of a call is unknown, so no cap in dollars can be kept. {_SET_PRICES}")
        spent, expected = self._episode_usd, self._expected_usd
        if spent >= budget.episode_usd or spent + self._last_call_usd > budget.episode_usd + 1e-12:
            raise EpisodeBudgetSpent(f"budget.episode_usd = {budget.episode_usd:g} allows no further call")

        # A turn's first request has been given room. After a billed failure, a retry may need more.
        at_most = self._call.at_most_usd if self._call else None
        needs_more_room = self._turn_usd and at_most is not None and self._turn_usd + expected > at_most
        cap = self._is_blocked_by_others() if needs_more_room else None
        if cap := cap or self._ledger.reserve(self._hold_name, expected, self._payer, seconds=HOLD_SECONDS):
            raise OverBudget(f"{cap} allows no further call")
        self._call = self._call or OpenCall(payer=self._payer, at_most_usd=expected)

    def _close_call(self) -> None:
        if self._call:
            self._call = None
            self._calls.close(self._payer.episode)

    def _save_call(self, *, sent: bool) -> None:
        assert self._call, "`_check` has opened the call"
        self._call = self._call.model_copy(update={"sent": sent, "assumed_usd": self._assumed_usd})
        self._calls.save(self._call)


def charge(input_tokens: int, output_tokens: int, usd: float | None) -> None:
    """Record a call of an agent in the ledger. Call this from the policy's `act`. `usd` is None if it is unknown."""
    if meter := _current_meter.get():
        meter.charge(input_tokens, output_tokens, usd)


def check_budget() -> None:
    """End the agent's work if a budget is used up. Call this from the policy's `act`, before each paid request.

    If the process dies before the `charge` that follows, the request is booked with an unknown cost.
    """
    if meter := _current_meter.get():
        meter.before_request()
