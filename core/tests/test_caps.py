"""A cap is passed by at most one call at any concurrency, and a cost that is unknown never counts as zero."""

import asyncio
import itertools
import os
import random
import signal

import pytest

import trainwright as tw
from chat_server import reply
from lab import wait_until

SIMULATED = ("provider.type=simulator", "episode.max_turns=6")


class Bill:
    """What a service has really charged, and how many of its calls were in flight at once."""

    def __init__(self, costs):
        self.costs = iter(costs)
        self.charged = []
        self.in_flight = self.most_in_flight = 0


class PaidAgent:
    profile = tw.Profile(name="paid", model="large")

    def __init__(self, bill, reports=True):
        self.bill, self.reports = bill, reports

    async def act(self, messages, tools):
        tw.check_budget()
        bill = self.bill
        bill.in_flight += 1
        bill.most_in_flight = max(bill.most_in_flight, bill.in_flight)
        await asyncio.sleep(0.03)
        bill.in_flight -= 1
        bill.charged.append(usd := next(bill.costs))
        tw.charge(1, 1, usd if self.reports else None)
        return tw.Turn(calls=(tw.ToolCall("list_files", {}),))


class BoundedAgent(PaidAgent):
    def max_cost(self, messages, tools):
        return 0.25


async def play(lab, agents, *overrides):
    async with lab.engine(*SIMULATED, *overrides) as engine:
        task = engine.task()
        return await tw.together(engine.run_episode(task, agent, 0) for agent in agents)


COSTS = {
    "even": lambda: itertools.repeat(0.25),
    "cheap at first": lambda: itertools.chain([0.001] * 3, itertools.repeat(0.25)),
    "free at first": lambda: itertools.chain([0.0], itertools.repeat(0.25)),
    "random": lambda: (0.25 * rng.random() ** 3 for rng in itertools.repeat(random.Random(0))),
}


@pytest.mark.parametrize("agent", [PaidAgent, BoundedAgent])
@pytest.mark.parametrize("costs", COSTS)
@pytest.mark.slow
async def test_many_episodes_in_two_engines_pass_a_cap_by_at_most_one_call(lab, agent, costs):
    bill = Bill(COSTS[costs]())
    halves = await asyncio.gather(*(play(lab, [agent(bill) for _ in range(8)], "budget.total_usd=1") for _ in range(2)))
    assert 0.75 <= sum(bill.charged) <= 1.25
    assert "over_budget" in {episode.status for episodes in halves for episode in episodes}
    costs = lab.json("costs")
    assert (costs["total_usd"], costs["held_usd"]) == (pytest.approx(sum(bill.charged)), 0)


@pytest.mark.parametrize("agent, cap", [(PaidAgent, 20), (BoundedAgent, 3)])
async def test_a_cap_with_room_lets_calls_run_together_and_stops_none(lab, agent, cap):
    bill = Bill(itertools.repeat(0.01))
    episodes = await play(lab, [agent(bill) for _ in range(8)], f"budget.total_usd={cap}")
    assert {episode.stop_reason for episode in episodes} == {"max_turns"}
    assert bill.most_in_flight >= 4


async def test_unknown_costs_count_against_a_cap_at_the_most_that_they_can_be(lab):
    bill = Bill(itertools.repeat(0.25))
    await play(lab, [BoundedAgent(bill, reports=False) for _ in range(8)], "budget.total_usd=1")
    costs = lab.json("costs")
    assert 1 <= sum(bill.charged) <= 1.25
    assert (costs["total_usd"], costs["assumed_usd"], costs["unpriced"]) == (0, sum(bill.charged), len(bill.charged))


@pytest.mark.parametrize("setting, calls, status", [("stop", 1, "over_budget"), ("allow", 24, "no_submission")])
async def test_a_cost_that_cannot_be_estimated_stops_all_episodes_under_a_cap(lab, setting, calls, status):
    bill = Bill(itertools.repeat(0.25))
    agents = [PaidAgent(bill, reports=False) for _ in range(4)]
    episodes = await play(lab, agents, "budget.total_usd=1", f"budget.unknown_costs={setting}")
    assert (len(bill.charged), {episode.status for episode in episodes}) == (calls, {status})


async def test_an_agent_whose_costs_can_never_be_known_is_refused_before_it_spends(lab):
    agent = PaidAgent(Bill([]))
    agent.reports_costs = False
    (episode,) = await play(lab, [agent], "budget.total_usd=1")
    assert (episode.status, agent.bill.charged) == ("over_budget", [])
    assert "prices" in episode.error


def test_a_call_whose_process_is_killed_is_in_the_ledger_and_blocks_no_other(lab, server):
    server.replies = [reply(("list_files", "{}")), "hang"]
    command = (
        "run",
        "--provider",
        "simulator",
        "--model",
        "m",
        "--base-url",
        server.url,
        "--set",
        "budget.total_usd=1",
    )
    process = lab.spawn(*command)
    wait_until(lambda: len(server.requests) == 2)
    os.kill(process.pid, signal.SIGKILL)
    warnings = process.communicate()[1]
    assert warnings.index("hold only if the cost of each call is known") < warnings.index("turn 2")

    costs = lab.json("costs")
    assert (costs["unpriced"], costs["assumed_usd"], costs["held_usd"]) == (1, 0.01, 0)
    assert lab.json(*command, "--resume")["cost_usd"] is None
