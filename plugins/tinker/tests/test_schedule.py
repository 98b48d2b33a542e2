"""The cookbook's real loop and the real engine, with Tinker and the jobs under the test's control."""

import asyncio
import contextlib
import json
import statistics

import pytest
import tinker

import trainwright as tw
from clouds import eventually, mock_cloud
from controlled_provider import ControlledJobs
from fake_tinker import FakeTinker
from toy_agent import on_tinker
from trainwright.store.home import Home

FIRST_JOBS = 9
"""Three groups of three are in flight at once."""


class Rig:
    def __init__(self, lab, paper):
        self.lab, self.paper, self.jobs = lab, paper, ControlledJobs()

    async def train(self, *overrides, resume=None):
        async with self.lab.engine("provider.type=puppet", *overrides, registry=tw.Registry([self.jobs])) as engine:
            for spec in ("task.toml", *engine.settings.outer.held_out):
                await engine.baselines(engine.task(spec))
            return await engine.train(resume)

    def home(self):
        return contextlib.closing(Home(self.lab.home))

    def straggle(self, is_slow):
        """Only these jobs are late: later groups, whose probes are cached, must not overtake the first three."""

        def holds(number, bundle):
            first = list(self.jobs.started.values())[:FIRST_JOBS]
            if is_slow(number, bundle) or len(first) < FIRST_JOBS:
                return True
            with tw.Archive(self.lab.home) as archive:
                ended = len(archive.episodes(status="completed"))
            return number >= FIRST_JOBS and ended + sum(is_slow(*job) for job in enumerate(first)) < FIRST_JOBS

        self.jobs.holds = holds

    def rewards(self, group):
        with self.home() as home:
            return [reward for id in group["episode_ids"] if (reward := home.episodes.get(id).reward) is not None]

    def check_updates(self, steps):
        """Each update's advantages are the engine's rewards, less their group's mean."""
        for step, update in zip(steps, self.paper.updates, strict=True):
            groups = [self.rewards(group) for group in step["groups"] if group["trained"]]
            expected = [reward - statistics.fmean(group) for group in groups for reward in group]
            sent = [datum.loss_fn_inputs["advantages"].tolist()[-1] for datum in update.data]
            assert sorted(sent) == pytest.approx(sorted(expected), abs=1e-6) and any(sent)


@pytest.fixture
def rig(lab, toy_agent, monkeypatch):
    on_tinker(lab, toy_agent)
    return Rig(lab, FakeTinker(monkeypatch, toy_agent))


def groups_of(run):
    return {group["number"]: group for step in run["steps"] for group in step["groups"]}


async def test_a_synchronous_run_samples_from_each_new_checkpoint_and_pays_for_every_token(rig):
    run = await rig.train("outer.max_steps_off_policy=0", "outer.groups=2", "outer.loss=ppo")
    rig.check_updates(run["steps"])
    assert [update.loss for update in rig.paper.updates] == ["ppo"] * 2
    assert [sample.path[-4:] for sample in rig.paper.sampled] == ["0000"] * 6 + ["0001"] * 6
    assert [group["staleness"] for group in groups_of(run).values()] == [0] * 4
    assert {ttl for name, ttl in rig.paper.saved if name.startswith("step-")} == {None}

    kinds = {kind["kind"]: kind for kind in await asyncio.to_thread(lambda: rig.lab.json("costs")["kinds"])}
    prompt, sampled = (sum(len(getattr(s, part)) for s in rig.paper.sampled) for part in ("prompt", "tokens"))
    trained = sum(datum.model_input.length for update in rig.paper.updates for datum in update.data)
    assert (kinds["agent"]["input_tokens"], kinds["agent"]["output_tokens"]) == (prompt, sampled)
    assert kinds["agent"]["usd"] == pytest.approx((prompt - 0.5 * 10 * 12 + 2 * sampled) / 1e6)
    assert (kinds["outer"]["input_tokens"], kinds["outer"]["usd"]) == (trained, pytest.approx(3 * trained / 1e6))


async def test_at_the_limit_a_straggler_is_cut_and_the_rest_of_its_group_is_trained(rig):
    rig.straggle(lambda number, _: number == 0)
    run = await rig.train("outer.steps=5")
    (slow,) = (group for group in groups_of(run).values() if group["cut"])
    assert (slow["cut"], slow["staleness"], slow["trained"], len(slow["episode_ids"])) == (1, 2, True, 2)
    assert run["steps"][2]["groups"] == (slow,) and run["steps"][2]["metrics"]["left_out"] == 1
    assert max(group["staleness"] for group in groups_of(run).values()) == 2
    assert rig.jobs.cancelled == [next(iter(rig.jobs.started))]
    rig.check_updates(run["steps"])


async def test_a_group_that_is_slow_as_a_whole_is_cancelled_and_replaced(rig):
    rig.straggle(lambda _, bundle: bundle.seed == next(iter(rig.jobs.started.values())).seed)
    run = await rig.train("outer.steps=4")
    (dropped,) = (group for group in groups_of(run).values() if not group["trained"])
    assert (dropped["cut"], len(groups_of(run)), len(rig.jobs.cancelled)) == (3, 5, 3)
    rig.check_updates(run["steps"])


@pytest.mark.parametrize("setting, steps_without_it", [("wait", 2), ("train", 4)])
async def test_a_straggler_can_be_waited_for_or_trained_late(rig, setting, steps_without_it):
    rig.jobs.holds = lambda number, _: number == 0
    training = asyncio.create_task(rig.train("outer.steps=5", f"outer.past_limit={setting}"))
    await eventually(lambda: len(rig.paper.updates) == steps_without_it and len(rig.jobs.collected) == 15)
    await asyncio.sleep(0.5)
    assert len(rig.paper.updates) == steps_without_it
    rig.jobs.holds = lambda *_: False
    groups = groups_of(await training).values()
    assert max(group["staleness"] for group in groups) == steps_without_it
    assert all(group["trained"] and not group["cut"] for group in groups)


async def test_an_infrastructure_fault_leaves_its_group(rig):
    rig.jobs.breaks = lambda number, _: number == 0
    rig.paper.replies = [tinker.TinkerError("the sampler is gone")]
    run = await rig.train("outer.steps=1", "outer.group_size=5")
    assert (len(rig.paper.updates[0].data), run["steps"][0]["metrics"]["left_out"]) == (3, 2)
    rig.check_updates(run["steps"])


async def test_an_outage_ends_the_run_and_the_resumed_run_uses_the_jobs_that_were_written(rig):
    rig.jobs.breaks = lambda *_: True
    with pytest.raises(tw.TrainwrightError, match=r"the pod was lost.*--resume run-"):
        await rig.train("outer.steps=1")
    rig.jobs.breaks = lambda *_: False
    run = await rig.train("outer.steps=3", resume="latest")
    assert len(rig.paper.sampled) == 9
    rig.check_updates(run["steps"])


async def test_a_failed_update_is_made_again_from_the_same_episodes(rig):
    rig.paper.update_errors = [tinker.TinkerError("the trainer is gone")]
    with pytest.raises(tw.InfrastructureFault, match=r"the trainer is gone.*--resume run-"):
        await rig.train("outer.steps=1")
    run = await rig.train("outer.steps=1", resume="latest")
    assert (len(rig.paper.sampled), len(rig.jobs.started)) == (3, 3)
    assert rig.paper.loaded == [("tinker://fake/step-0000", "weights and optimizer")]
    assert not list((rig.lab.home / "training" / run["id"] / "groups").iterdir())
    rig.check_updates(run["steps"])


@pytest.mark.parametrize("cap", [0.0012, 0.0025])
async def test_the_cap_holds_and_a_higher_one_lets_the_run_go_on(rig, cap):
    with pytest.raises(tw.OverBudget, match=r"budget\.run_usd.*--resume"):
        await rig.train("outer.max_steps_off_policy=0", f"budget.run_usd={cap}")
    with rig.home() as home:
        assert 0 < home.ledger.total_usd() <= cap
    run = await rig.train("outer.max_steps_off_policy=0", "budget.run_usd=1", resume="latest")
    assert [len(update.data) for update in rig.paper.updates] == [3, 3] and len(rig.paper.sampled) == 6
    rig.check_updates(run["steps"])


async def test_held_out_tasks_are_scored_beside_the_training_and_after_a_resume(rig):
    settings = ("outer.steps=3", "outer.held_out=['triage']", "outer.held_out_every=2")
    rig.jobs.holds = lambda _, bundle: bundle.task.family == "triage"
    training = asyncio.create_task(rig.train(*settings))
    await eventually(lambda: ("step-0003", None) in rig.paper.saved and len(rig.jobs.started) == 12)
    await asyncio.sleep(0.2)
    training.cancel()
    await asyncio.wait([training])
    rig.jobs.holds = lambda *_: False
    run = await rig.train(*settings, resume="latest")
    assert [len(step["held_out_ids"]) for step in run["steps"]] == [0, 3, 3]
    assert [step["held_out_reward"] is not None for step in run["steps"]] == [False, True, True]
    assert len(rig.paper.sampled) == 15 and [s.path[-4:] for s in rig.paper.sampled[-3:]] == ["0003"] * 3
    rig.check_updates(run["steps"])


async def test_120_episodes_in_flight_leave_no_task_job_or_pod_when_cancelled(rig):
    before = asyncio.all_tasks()
    async with rig.lab.engine("provider={type='mock', speed=100000}") as engine:
        await engine.baselines(engine.task())
    (rig.lab.folder / "task.toml").write_text(
        (rig.lab.folder / "task.toml").read_text() + "[limits]\ntrain_seconds=604800"
    )
    slow = "provider={type='mock', speed=100, job_minutes=[9000, 9000], pod_boot_minutes=0.1}"
    async with rig.lab.engine(
        slow, "outer.groups=5", "outer.group_size=8", "outer.steps=54", "budget.episode_usd=999"
    ) as engine:
        training = asyncio.create_task(engine.train())
        waiting = "SELECT COUNT(*) FROM waiters"
        await eventually(lambda: training.done() or engine.home.database.value(waiting) == 120, 200)
        cloud = mock_cloud(rig.lab.home, 100)
        while len(await cloud.list()) < 16:
            await asyncio.sleep(0.05)
        assert training.cancel() and len(rig.paper.sampled) == 120
        await asyncio.wait([training])
        assert engine.home.database.value(waiting) == 0
    assert asyncio.all_tasks() == before
    assert await cloud.list() == []
    with rig.home() as home:
        assert set(home.queue.counts()) == {"done", "cancelled"} and home.queue.counts()["done"] == 1
        assert {episode.error for episode in home.episodes.matching()} == {"interrupted"}


def test_train_refuses_before_anything_is_spent_and_says_what_to_run(rig, monkeypatch):
    lab, train = rig.lab, ("train", "--provider", "simulator")
    assert "trainwright baselines --task task.toml" in lab.json(*train, code=1)["error"]
    assert (
        "trainwright baselines --outer tinker"
        in lab.json(*train, "--set", "outer.held_out=['triage']", code=1)["error"]
    )
    lab.json("baselines", "--provider", "simulator")
    assert "only the cookbook's qwen3" in lab.json(*train, "--set", "outer.renderer=llama3", code=2)["error"]
    config = lab.folder / "trainwright.toml"
    config.write_text(config.read_text().partition("[outer.usd_per_million]")[0])
    assert "no budget could hold" in lab.json(*train, code=2)["error"]
    monkeypatch.delenv("TINKER_API_KEY")
    assert "export TINKER_API_KEY" in lab.json(*train, code=2)["error"]
    assert (lab.json("runs"), rig.paper.saved) == ([], [])


def test_tinkers_own_price_list_is_used_for_its_own_server(folder, monkeypatch):
    from tinker_cookbook.utils import cost_estimation

    from trainwright_tinker.account import prices_of
    from trainwright_tinker.config import TinkerConfig

    row = {"tinker_id": TinkerConfig().model, "prefill": "$1", "cached_prefill": "$0.5", "sample": "$2", "train": "$3"}
    (folder / "prices.json").write_text(json.dumps([row]))
    monkeypatch.setattr(cost_estimation, "_pricing_fetched", False)
    cost_estimation.load_model_pricing(url=(folder / "prices.json").as_uri())
    monkeypatch.delenv("TINKER_BASE_URL")
    assert prices_of(TinkerConfig()).of_turn(3_000_000, 2_000_000, 1_000_000) == 4
    with pytest.raises(tw.ConfigError, match="lacks other/model"):
        prices_of(TinkerConfig(model="other/model"))


def test_a_smoke_run_is_one_step_of_two_short_jobs_on_the_first_task(rig):
    everything = ("--provider", "simulator", "--set", "outer.held_out=['triage']", "--set", "outer.groups=5")
    rig.lab.json("baselines", "--task", "task.toml", *everything)
    (step,) = rig.lab.json("train", "--smoke", *everything)["steps"]
    assert (step["episodes"], step["held_out_reward"]) == (2, None)
    with rig.home() as home:
        assert {episode.settings.steps for episode in home.episodes.matching()} == {2}


def test_the_defaults_are_the_originals_and_the_example_spells_them_out(folder):
    from installing import ROOT
    from trainwright.plugins.choosing import effective_settings

    plain, example = (
        tw.load_settings(overrides=["outer.type=tinker"]),
        tw.load_settings(ROOT / "docs/examples/tinker.toml"),
    )
    outer = effective_settings(plain, tw.Registry())["outer"]
    assert outer == effective_settings(example, tw.Registry())["outer"]
    keys = ("model", "lora_rank", "learning_rate", "group_size", "groups", "loss", "max_steps_off_policy", "held_out")
    assert [outer[key] for key in keys] == [
        "Qwen/Qwen3.6-35B-A3B",
        8,
        4e-5,
        8,
        5,
        "importance_sampling",
        2,
        ["triage:standard"],
    ]
    assert len(outer["tasks"]) == 5
    assert tw.Engine(tw.Settings(task="unit_ladder", outer={"type": "tinker"})).settings.outer.tasks == ()
