"""The cookbook's real loop and the real engine, with a fake Tinker and jobs that the test controls."""

import asyncio
import contextlib
import json
import statistics

import pytest
import tinker

import trainwright as tw
from clouds import eventually, mock_cloud
from controlled_provider import ControlledJobs
from fake_tinker import CACHED_TOKENS, STALL, FakeTinker
from toy_agent import on_tinker
from trainwright.scheduler import worker
from trainwright.store.home import Home

FIRST_JOBS = 9
"""The number of jobs in flight at the start: three groups of three episodes."""


class Harness:
    """Runs training in a lab. `tinker` is the fake Tinker client, and `jobs` controls the provider."""

    def __init__(self, lab, fake_tinker):
        self.lab = lab
        self.tinker = fake_tinker
        self.jobs = ControlledJobs()

    async def train(self, *overrides, resume=None):
        provider = f"provider.type={self.jobs.provider_name}"
        async with self.lab.engine(provider, *overrides, registry=tw.Registry([self.jobs])) as engine:
            for spec in ("task.toml", *engine.settings.outer.held_out):
                await engine.baselines(engine.task(spec))
            return await engine.train(resume)

    def home(self):
        return contextlib.closing(Home(self.lab.home))

    def make_stragglers(self, is_slow):
        """Hold the jobs for which `is_slow(number, bundle)` is true, and let no other job finish late.

        Later groups start faster, because their validation results are cached. Their jobs are therefore held until
        the first three groups' other episodes have completed.
        """

        def holds(number, bundle):
            first_bundles = list(self.jobs.started.values())[:FIRST_JOBS]
            if is_slow(number, bundle) or len(first_bundles) < FIRST_JOBS:
                return True
            if number < FIRST_JOBS:
                return False
            with tw.Archive(self.lab.home) as archive:
                completed = len(archive.episodes(status="completed"))
            slow = sum(is_slow(*job) for job in enumerate(first_bundles))
            return completed + slow < FIRST_JOBS

        self.jobs.holds = holds

    def rewards(self, group):
        with self.home() as home:
            rewards = [home.episodes.get(episode_id).reward for episode_id in group["episode_ids"]]
        return [reward for reward in rewards if reward is not None]

    def check_updates(self, steps):
        """Check that each advantage sent to Tinker was the episode's reward minus its group's mean."""
        for step, update in zip(steps, self.tinker.updates, strict=True):
            groups = [self.rewards(group) for group in step["groups"] if group["trained"]]
            expected = [reward - statistics.fmean(group) for group in groups for reward in group]
            sent = [datum.loss_fn_inputs["advantages"].tolist()[-1] for datum in update.data]
            assert sorted(sent) == pytest.approx(sorted(expected), abs=1e-6) and any(sent)


@pytest.fixture
def harness(lab, toy_agent, monkeypatch):
    on_tinker(lab, toy_agent)
    # The worker repeats a broken job's `collect` as often as usual, but does not wait 16 seconds for each attempt.
    monkeypatch.setattr(worker, "RETRY_WAITS", (0,) * len(worker.RETRY_WAITS))
    return Harness(lab, FakeTinker(monkeypatch, toy_agent))


def groups_of(run):
    return {group["number"]: group for step in run["steps"] for group in step["groups"]}


async def test_a_synchronous_run_samples_from_each_new_checkpoint_and_pays_for_every_token(harness):
    run = await harness.train("outer.max_steps_off_policy=0", "outer.groups=2", "outer.loss=ppo")
    harness.check_updates(run["steps"])
    assert [update.loss for update in harness.tinker.updates] == ["ppo"] * 2
    assert [sample.path[-4:] for sample in harness.tinker.sampled] == ["0000"] * 6 + ["0001"] * 6
    assert [group["staleness"] for group in groups_of(run).values()] == [0] * 4
    assert {ttl for name, ttl in harness.tinker.saved if name.startswith("step-")} == {None}

    kinds = {kind["kind"]: kind for kind in await asyncio.to_thread(lambda: harness.lab.json("costs")["kinds"])}
    prompt = sum(len(sample.prompt) for sample in harness.tinker.sampled)
    sampled = sum(len(sample.tokens) for sample in harness.tinker.sampled)
    trained = sum(datum.model_input.length for update in harness.tinker.updates for datum in update.data)
    assert (kinds["agent"]["input_tokens"], kinds["agent"]["output_tokens"]) == (prompt, sampled)
    assert kinds["agent"]["usd"] == pytest.approx((prompt - 0.5 * CACHED_TOKENS * 12 + 2 * sampled) / 1e6)
    assert (kinds["outer"]["input_tokens"], kinds["outer"]["usd"]) == (trained, pytest.approx(3 * trained / 1e6))


async def test_at_the_staleness_limit_a_straggler_is_cancelled_and_the_rest_of_its_group_is_trained(harness):
    harness.make_stragglers(lambda number, _: number == 0)
    run = await harness.train("outer.steps=5")
    (slow,) = (group for group in groups_of(run).values() if group["cut"])
    assert (slow["cut"], slow["staleness"], slow["trained"], len(slow["episode_ids"])) == (1, 2, True, 2)
    assert run["steps"][2]["groups"] == (slow,) and run["steps"][2]["metrics"]["left_out"] == 1
    assert max(group["staleness"] for group in groups_of(run).values()) == 2
    assert harness.jobs.cancelled == [next(iter(harness.jobs.started))]
    harness.check_updates(run["steps"])


async def test_a_group_whose_jobs_are_all_slow_is_cancelled_and_replaced(harness):
    harness.make_stragglers(lambda _, bundle: bundle.seed == next(iter(harness.jobs.started.values())).seed)
    run = await harness.train("outer.steps=4")
    (dropped,) = (group for group in groups_of(run).values() if not group["trained"])
    assert (dropped["cut"], len(groups_of(run)), len(harness.jobs.cancelled)) == (3, 5, 3)
    harness.check_updates(run["steps"])


@pytest.mark.parametrize("setting, steps_while_held", [("wait", 2), ("train", 4)])
async def test_a_straggler_can_be_waited_for_or_trained_late(harness, setting, steps_while_held):
    harness.jobs.holds = lambda number, _: number == 0
    training = asyncio.create_task(harness.train("outer.steps=5", f"outer.past_limit={setting}"))
    await eventually(lambda: len(harness.tinker.updates) == steps_while_held and len(harness.jobs.collected) == 15)
    await asyncio.sleep(0.5)
    assert len(harness.tinker.updates) == steps_while_held
    harness.jobs.holds = lambda *_: False
    groups = groups_of(await training).values()
    assert max(group["staleness"] for group in groups) == steps_while_held
    assert all(group["trained"] and not group["cut"] for group in groups)


async def test_an_episode_with_an_infrastructure_fault_is_left_out_of_its_group(harness):
    harness.jobs.breaks = lambda number, _: number == 0
    harness.tinker.replies = [tinker.TinkerError("the sampler is gone")]
    run = await harness.train("outer.steps=1", "outer.group_size=5")
    assert (len(harness.tinker.updates[0].data), run["steps"][0]["metrics"]["left_out"]) == (3, 2)
    harness.check_updates(run["steps"])


async def test_an_outage_ends_the_run_and_the_resumed_run_reuses_the_sampled_episodes(harness):
    harness.jobs.breaks = lambda *_: True
    with pytest.raises(tw.TrainwrightError, match=r"the pod was lost.*--resume run-"):
        await harness.train("outer.steps=1")
    harness.jobs.breaks = lambda *_: False
    run = await harness.train("outer.steps=3", resume="latest")
    assert len(harness.tinker.sampled) == 9
    harness.check_updates(run["steps"])


async def test_a_failed_update_is_repeated_on_resume_with_the_same_episodes(harness):
    harness.tinker.update_errors = [tinker.TinkerError("the trainer is gone")]
    with pytest.raises(tw.InfrastructureFault, match=r"the trainer is gone.*--resume run-"):
        await harness.train("outer.steps=1")
    run = await harness.train("outer.steps=1", resume="latest")
    assert (len(harness.tinker.sampled), len(harness.jobs.started)) == (3, 3)
    assert harness.tinker.loaded == [("tinker://fake/step-0000", "weights and optimizer")]
    assert not list((harness.lab.home / "training" / run["id"] / "groups").iterdir())
    harness.check_updates(run["steps"])


async def test_a_reply_that_stalls_is_asked_for_again_and_its_cost_is_unknown(harness):
    harness.tinker.replies = [STALL, STALL]
    run = await harness.train("outer.steps=1", "outer.timeout_seconds=1")
    assert (run["steps"][0]["episodes"], len(harness.tinker.sampled)) == (3, 3)
    harness.check_updates(run["steps"])
    with harness.home() as home:
        assert [row["unpriced"] for row in home.ledger.by("kind") if row["kind"] == "agent"] == [2]


async def test_after_an_update_stalls_training_goes_back_to_the_last_checkpoint(harness):
    harness.tinker.update_errors = [STALL]
    run = await harness.train("outer.steps=1", "outer.timeout_seconds=2")
    assert harness.tinker.loaded == [("tinker://fake/step-0000", "weights and optimizer")]
    assert (len(harness.tinker.sampled), len(harness.jobs.started)) == (3, 3)
    harness.check_updates(run["steps"])


async def test_a_service_that_stays_stalled_ends_the_run(harness):
    harness.tinker.update_errors = [STALL] * 2
    with pytest.raises(tw.InfrastructureFault, match=r"Tinker stalled.*--resume run-"):
        await harness.train("outer.steps=1", "outer.timeout_seconds=1", "outer.retries=1")


@pytest.mark.parametrize("cap", [0.0012, 0.0025])
async def test_a_run_stops_within_its_budget_and_resumes_with_a_higher_one(harness, cap):
    with pytest.raises(tw.OverBudget, match=r"budget\.run_usd.*--resume"):
        await harness.train("outer.max_steps_off_policy=0", f"budget.run_usd={cap}")
    with harness.home() as home:
        assert 0 < home.ledger.total_usd() <= cap
    run = await harness.train("outer.max_steps_off_policy=0", "budget.run_usd=1", resume="latest")
    assert [len(update.data) for update in harness.tinker.updates] == [3, 3] and len(harness.tinker.sampled) == 6
    harness.check_updates(run["steps"])


async def test_held_out_tasks_are_scored_during_training_and_after_a_resume(harness):
    settings = ("outer.steps=3", "outer.held_out=['triage']", "outer.held_out_every=2")
    harness.jobs.holds = lambda _, bundle: bundle.task.family == "triage"
    training = asyncio.create_task(harness.train(*settings))
    await eventually(lambda: ("step-0003", None) in harness.tinker.saved and len(harness.jobs.started) == 12)
    await asyncio.sleep(0.2)
    training.cancel()
    await asyncio.wait([training])
    harness.jobs.holds = lambda *_: False
    run = await harness.train(*settings, resume="latest")
    assert [len(step["held_out_ids"]) for step in run["steps"]] == [0, 3, 3]
    assert [step["held_out_reward"] is not None for step in run["steps"]] == [False, True, True]
    assert len(harness.tinker.sampled) == 15 and [s.path[-4:] for s in harness.tinker.sampled[-3:]] == ["0003"] * 3
    harness.check_updates(run["steps"])


@pytest.mark.slow
async def test_cancelling_120_episodes_leaves_no_asyncio_task_job_or_pod(harness):
    before = asyncio.all_tasks()
    async with harness.lab.engine("provider={type='mock', speed=100000}") as engine:
        await engine.baselines(engine.task())
    task_file = harness.lab.folder / "task.toml"
    task_file.write_text(task_file.read_text() + "[limits]\ntrain_seconds=604800")
    slow = "provider={type='mock', speed=100, job_minutes=[9000, 9000], pod_boot_minutes=0.1}"
    async with harness.lab.engine(
        slow, "outer.groups=5", "outer.group_size=8", "outer.steps=54", "budget.episode_usd=999"
    ) as engine:
        training = asyncio.create_task(engine.train())
        count_waiters = "SELECT COUNT(*) FROM waiters"
        await eventually(lambda: training.done() or engine.home.database.value(count_waiters) == 120, 200)
        cloud = mock_cloud(harness.lab.home, 100)
        while len(await cloud.list()) < 16:
            await asyncio.sleep(0.05)
        assert training.cancel() and len(harness.tinker.sampled) == 120
        await asyncio.wait([training])
        assert engine.home.database.value(count_waiters) == 0
    assert asyncio.all_tasks() == before
    assert await cloud.list() == []
    with harness.home() as home:
        assert set(home.queue.counts()) == {"done", "cancelled"} and home.queue.counts()["done"] == 1
        assert {episode.error for episode in home.episodes.matching()} == {"interrupted"}


def test_train_refuses_before_anything_is_spent_and_says_what_to_run(harness, monkeypatch):
    lab = harness.lab
    train = ("train", "--provider", "simulator")
    assert "trainwright baselines --task task.toml" in lab.json(*train, code=1)["error"]
    assert (
        "trainwright baselines --outer tinker"
        in lab.json(*train, "--set", "outer.held_out=['triage']", code=1)["error"]
    )
    lab.json("baselines", "--provider", "simulator")
    assert "Use one of the cookbook's qwen3" in lab.json(*train, "--set", "outer.renderer=llama3", code=2)["error"]
    config = lab.folder / "trainwright.toml"
    config.write_text(config.read_text().partition("[outer.usd_per_million]")[0])
    assert "budgets cannot be enforced" in lab.json(*train, code=2)["error"]
    monkeypatch.delenv("TINKER_API_KEY")
    assert "export TINKER_API_KEY" in lab.json(*train, code=2)["error"]
    assert (lab.json("runs"), harness.tinker.saved) == ([], [])


def test_hosted_tinker_uses_the_published_price_list(folder, monkeypatch):
    from tinker_cookbook.utils import cost_estimation

    from trainwright_tinker.account import prices_of
    from trainwright_tinker.config import TinkerConfig

    row = {"tinker_id": TinkerConfig().model, "prefill": "$1", "cached_prefill": "$0.5", "sample": "$2", "train": "$3"}
    (folder / "prices.json").write_text(json.dumps([row]))
    monkeypatch.setattr(cost_estimation, "_pricing_fetched", False)
    cost_estimation.load_model_pricing(url=(folder / "prices.json").as_uri())
    monkeypatch.delenv("TINKER_BASE_URL")
    assert prices_of(TinkerConfig()).turn_cost(3_000_000, 2_000_000, 1_000_000) == 4
    with pytest.raises(tw.ConfigError, match="lacks other/model"):
        prices_of(TinkerConfig(model="other/model"))


def test_a_smoke_run_is_one_step_of_two_short_jobs_on_the_first_task(harness):
    options = ("--provider", "simulator", "--set", "outer.held_out=['triage']", "--set", "outer.groups=5")
    harness.lab.json("baselines", "--task", "task.toml", *options)
    (step,) = harness.lab.json("train", "--smoke", *options)["steps"]
    assert (step["episodes"], step["held_out_reward"]) == (2, None)
    with harness.home() as home:
        assert {episode.settings.steps for episode in home.episodes.matching()} == {2}


def test_the_defaults_match_ai_trains_ai_and_the_example_config(folder):
    from installing import ROOT
    from trainwright.effective_settings import effective_settings

    defaults = tw.load_settings(overrides=["outer.type=tinker"])
    example = tw.load_settings(ROOT / "docs/examples/tinker.toml")
    outer = effective_settings(defaults, tw.Registry())["outer"]
    in_example = effective_settings(example, tw.Registry())["outer"]
    for key in ("tasks", "held_out"):  # The example's agent writes verifiers, for the same families.
        tasks = [tw.Engine().task(spec) for spec in in_example[key]]
        assert {task.environment for task in tasks} == {"verifiers"}
        in_example[key] = [task.name for task in tasks]
    assert outer == in_example
    expected = {
        "model": "Qwen/Qwen3.6-35B-A3B",
        "lora_rank": 8,
        "learning_rate": 4e-5,
        "group_size": 8,
        "groups": 5,
        "loss": "importance_sampling",
        "max_steps_off_policy": 2,
        "held_out": ["triage:standard"],
    }
    assert {key: outer[key] for key in expected} == expected
    assert len(outer["tasks"]) == 5
    assert tw.Engine(tw.Settings(task="unit_ladder", outer={"type": "tinker"})).settings.outer.tasks == ()
