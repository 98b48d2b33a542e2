"""Tests of budgets and costs, in the mock's simulated dollars."""

import asyncio
import csv
import json
from pathlib import Path

import pytest

import trainwright as tw
from clouds import eventually, mock_cloud
from stand_ins import SUBMIT, Script

MOCK = ("provider.type=mock", "provider.speed=5000", 'provider.ladder=[{gpu="NVIDIA A40"}]')
TRAIN = ("train", "--outer", "repeater", *(f"--set={setting}" for setting in MOCK))


def bill(lab):
    return mock_cloud(lab.home, 5000).statement()


async def test_the_homes_cap_counts_the_jobs_that_are_running(lab):
    async with lab.engine(*MOCK, "budget.total_usd=5") as engine:
        await engine.rehearse(engine.task(), Script(SUBMIT))
        episodes = await asyncio.gather(*(engine.run_episode(engine.task(), Script(SUBMIT), n) for n in range(40)))
    assert {e.status for e in episodes} == {"completed", "over_budget"}
    assert all(e.reward is None and "total_usd = 5" in e.error for e in episodes if e.status == "over_budget")
    assert (3 < bill(lab)["usd"] <= 5, bill(lab)["running"]) == (True, 0)


@pytest.mark.slow
def test_at_its_cap_a_run_drains_deletes_its_pods_and_can_be_resumed(lab):
    error = lab.json(*TRAIN, "--steps", 12, "--set", "budget.run_usd=3", code=1)["error"]
    (run,) = (entry for entry in lab.json("runs") if entry["kind"] == "run")
    assert "run_usd = 3" in error and f"train --resume {run['id']}" in error
    assert 0 < len(run["steps"]) < 12
    assert all(step["mean_reward"] is not None for step in run["steps"])
    assert (sum(step["usd"] for step in lab.json("costs")["steps"]) <= 3, bill(lab)["running"]) == (True, 0)
    resumed = lab.json("train", "--resume", "--set", "budget.run_usd=30")
    assert (resumed["steps"][: len(run["steps"])], len(resumed["steps"])) == (run["steps"], 12)


async def test_a_job_is_stopped_at_its_episodes_budget_and_that_result_is_not_reused(lab):
    poor = await lab.episode(Script(SUBMIT, usd=0.05), *MOCK, "budget.episode_usd=0.1")
    assert (poor.status, poor.reward, poor.post) == ("job_failed", pytest.approx(0.35), None)
    assert "episode_usd = 0.1" in poor.error
    assert poor.cost_usd == pytest.approx(0.1, abs=0.001)
    rich = await lab.episode(Script(SUBMIT), *MOCK)
    assert (rich.status, rich.cached) == ("completed", False)


async def test_nothing_is_rented_for_an_episode_that_has_no_money_left(lab):
    async with lab.engine(*MOCK) as engine:
        await engine.baselines(engine.task())
    assert (await lab.episode(Script(SUBMIT, usd=2), *MOCK)).status == "job_failed"
    assert bill(lab)["pods"] == 1


async def test_money_that_a_lost_pod_took_is_not_held_against_the_agent(lab):
    async with lab.engine(*MOCK) as engine:
        await engine.baselines(engine.task())
    settings = ("provider.speed=500", "provider.job_minutes=[14, 14]", "budget.episode_usd=0.26")
    playing = asyncio.create_task(lab.episode(Script(SUBMIT), *MOCK, *settings))
    cloud = mock_cloud(lab.home, 500)
    lose_pod = "UPDATE pods SET dies = :now WHERE id = 2 AND began + 200 < :now"
    await eventually(lambda: cloud.db.execute(lose_pod, {"now": cloud.clock.now()}).rowcount)
    episode = await playing
    assert "after a failed pod" in episode.error
    assert (episode.status, episode.reward) == ("infra_failed", None), episode.error


async def test_agent_calls_in_flight_count_against_the_cap(lab):
    class SlowScript(Script):
        async def act(self, messages, tools):
            tw.check_budget()
            await asyncio.sleep(0.05)
            return await super().act(messages, tools)

    await lab.episode(SlowScript(SUBMIT, usd=0.1), "provider.type=simulator")
    async with lab.engine("provider.type=simulator", "budget.total_usd=0.5") as engine:
        policies = [SlowScript(*[("list_files", {})] * 9, usd=0.1) for _ in range(10)]
        await asyncio.gather(*(engine.run_episode(engine.task(), policy, 0) for policy in policies))
        assert (engine.home.ledger.total_usd(), engine.home.ledger.held_usd()) == (pytest.approx(0.5), 0)


async def test_an_outer_trainers_updates_are_in_the_ledger_and_under_the_cap(lab):
    class PayingTrainer(tw.OuterTrainer):
        name = "paying"

        async def train(self, engine):
            while True:
                engine.run.check_budget(0.4)
                engine.run.charge(0.4, tokens=7)
                engine.run.record_step([])

    class Plugin:
        @tw.hookimpl
        def register_outer_trainers(self, register):
            register(PayingTrainer)

    settings = ("provider.type=simulator", "outer.type=paying", "budget.run_usd=1")
    async with lab.engine(*settings, registry=tw.Registry([Plugin()])) as engine:
        with pytest.raises(tw.OverBudget, match="2 of 10 steps saved"):
            await engine.train()
        assert [(row["step"], row["usd"]) for row in engine.home.ledger.by("step")] == [(1, 0.4), (2, 0.4)]


def test_costs_add_up_by_kind_gpu_and_step_and_in_both_exports(lab):
    lab.json(*TRAIN, "--steps", 2)
    costs = lab.json("costs", "--export", "my costs.csv")
    total = pytest.approx(costs["simulated_usd"])
    assert costs["total_usd"] == 0
    assert sum(row["usd"] for row in costs["kinds"]) == total == sum(row["usd"] for row in costs["gpus"])
    assert [row["step"] for row in costs["steps"] if row["simulated"]] == [1, 2]
    with Path("my costs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    lab.json("costs", "--export", "all.jsonl")
    entries = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    assert sum(float(row["usd"]) for row in rows) == total == sum(entry["usd"] for entry in entries)
    assert list(rows[0]) == list(entries[0])
    assert "already exists" in lab.json("costs", "--export", "all.jsonl", code=1)["error"]
    assert "2x NVIDIA A40 (simulated)" in lab.cli("costs", "--by", "gpu")[1]


def test_a_dry_run_rents_nothing_and_estimates_well_once_jobs_have_been_timed(lab):
    fixed_times = ("--set", "provider.job_minutes=[12, 12]", "--set", "provider.stragglers=0")
    upper_bound = lab.json(*TRAIN, *fixed_times, "--steps", 4, "--dry-run", "--set", "budget.run_usd=1")
    assert (upper_bound["episodes"], upper_bound["tasks"][0]["measured"], upper_bound["stopped_by"]) == (
        8,
        False,
        "budget.run_usd = 1",
    )
    assert (bill(lab)["pods"], lab.json("runs")) == (0, [])
    lab.json(*TRAIN, *fixed_times, "--steps", 4)
    expected = lab.json("train", "--resume", "--steps", 8, "--dry-run")
    assert (expected["steps"], expected["seconds"]) == (4, pytest.approx(4 * 13 * 60, rel=0.02))
    jobs = next(kind["usd"] for kind in lab.json("costs")["kinds"] if kind["kind"] == "pod_job")
    assert jobs < expected["total_usd"] < 1.35 * jobs
