"""Tests of the fleet's pool and ladder, on the mock cloud."""

import asyncio
import json
import shutil
import signal
import types

import pytest

import trainwright as tw
from chaos import assert_nothing_lost_or_leaked, run_with_chaos
from clouds import enqueue, eventually, mock_cloud
from lab import wait_until
from stand_ins import SUBMIT, Script, edit
from trainwright import testing
from trainwright_fleet import Rung
from trainwright_fleet.ladders import CheapestPerJob, Ordered
from trainwright_mock.cloud import MockCloud, MockMachine

SPEED = 5000
GPUS = {"cheap": {"usd_per_hour": 0.3, "pace": 0.5}, "fast": {"usd_per_hour": 0.5, "pace": 2, "memory_gb": 48}}


@pytest.fixture
def mock_engine(lab):
    """Return a function that builds an engine on a cloud with two GPU types. `gpu_changes` alters those types."""

    def engine(*plugins, gpu_changes=None, **keys):
        gpus = {name: gpu | (gpu_changes or {}).get(name, {}) for name, gpu in GPUS.items()}
        table = {"type": "mock", "speed": SPEED, "gpus": gpus, "ladder": [{"gpu": name} for name in GPUS], **keys}
        return tw.Engine(tw.Settings(home=lab.home, provider=table), registry=tw.Registry(plugins))

    return engine


async def play(engine, count=1, spec=None, first_seed=0):
    """Play `count` episodes at once, and close the engine."""
    async with engine:
        task = engine.task(spec)
        await engine.rehearse(task, engine.policy(task, 0))  # All episodes then share one validation of the job.
        seeds = range(first_seed, first_seed + count)
        return await asyncio.gather(*(engine.run_episode(task, engine.policy(task, seed), seed) for seed in seeds))


def rented(lab):
    """Return the cloud's row for each pod that was ever created."""
    return [dict(row) for row in mock_cloud(lab.home, SPEED).db.execute("SELECT * FROM pods")]


async def test_pods_are_reused_within_max_pods_and_the_ledger_matches_the_bill(lab, mock_engine):
    engine = mock_engine(max_pods=3, idle_minutes=25)
    episodes = await play(engine, 12)
    assert {(e.status, e.simulated, e.result.simulated) for e in episodes} == {("completed", True, True)}
    pods, bill = rented(lab), mock_cloud(lab.home, SPEED).statement()
    pods_at_each_creation = [sum(pod["created"] <= new["created"] < pod["dies"] for pod in pods) for new in pods]
    assert max(pods_at_each_creation) == 3
    assert (bill["running"], bill["jobs"]) == (0, 13)
    assert len(pods) < 6
    ledger = engine.home.ledger
    assert (ledger.total_usd(), ledger.total_usd(simulated=True)) == (0, pytest.approx(bill["usd"], rel=0.01))
    kinds = {row["kind"]: row for row in ledger.by("kind")}
    assert kinds["pod_job"]["seconds"] == pytest.approx(bill["job_seconds"] + 13 * 60, rel=0.02)
    assert kinds["pod_boot"]["seconds"] == pytest.approx(120 * len(pods), rel=0.25)
    assert episodes[0].cost_usd == pytest.approx(0.6 * (episodes[0].train_seconds + 60) / 3600, rel=0.02)


async def test_an_idle_pod_is_deleted_while_the_worker_keeps_running(lab, mock_engine):
    async with mock_engine() as engine:
        await engine.baselines(engine.task())
        await eventually(lambda: not mock_cloud(lab.home, SPEED).statement()["running"])
    (pod,) = rented(lab)
    assert 120 <= pod["dies"] - pod["ends"] <= 200


@pytest.mark.parametrize(
    "keys, gpu",
    [
        ({}, "cheap"),
        ({"gpu_changes": {"cheap": {"in_stock": 0}}}, "fast"),
        ({"gpu_changes": {"cheap": {"memory_gb": 16}}}, "fast"),
        ({"ladder": [{"gpu": "cheap", "max_usd_per_hour": 0.59}, {"gpu": "fast"}]}, "fast"),
        ({"ladder": [{"gpu": "unheard of"}, {"gpu": "fast", "cloud": "COMMUNITY"}]}, "fast"),
    ],
)
async def test_the_first_rung_that_fits_and_is_in_stock_is_taken(lab, mock_engine, keys, gpu):
    await play(mock_engine(**keys), spec="calc_chain:standard")
    assert {pod["gpu"] for pod in rented(lab)} == {gpu}


async def test_cheapest_per_job_learns_that_the_faster_gpu_costs_less_per_job(lab, mock_engine):
    for seed, gpu in enumerate(GPUS):
        await play(mock_engine(ladder=[{"gpu": gpu}]), first_seed=seed)
    await play(mock_engine(strategy="cheapest_per_job"), first_seed=2)
    assert rented(lab)[-1]["gpu"] == "fast"


async def test_a_plugin_can_order_the_ladder(lab, mock_engine):
    class Backwards(tw.Ladder):
        name = "backwards"

        def order(self, rungs):
            return rungs[::-1]

    plugin = types.SimpleNamespace(register_ladders=tw.hookimpl(lambda register: register(Backwards)))
    await play(mock_engine(plugin, strategy="backwards"))
    assert {pod["gpu"] for pod in rented(lab)} == {"fast"}
    with pytest.raises(tw.ConfigError, match="did you mean ordered"):
        await play(mock_engine(strategy="orderd"), first_seed=1)


@pytest.mark.parametrize(
    "keys, cause, max_pods_rented",
    [
        ({"ladder": [{"gpu": "fast", "max_usd_per_hour": 0.5}]}, "2x fast costs $1 an hour", 0),
        ({"gpu_changes": {name: {"in_stock": 0} for name in GPUS}, "wait_minutes": 9}, "no pod within 9 minutes", 0),
        ({"faults": {"bad_host": 1}}, "a CUDA operation failed", 6),
        ({"faults": {"stalled_pull": 1}}, "could not be reached for 15 minutes", 6),
    ],
)
async def test_a_cloud_that_cannot_serve_gives_no_reward_and_costs_little(
    lab, mock_engine, keys, cause, max_pods_rented
):
    (episode,) = await play(mock_engine(**keys))
    assert (episode.status, episode.reward, cause in episode.error) == ("infra_failed", None, True), episode.error
    bill = mock_cloud(lab.home, SPEED).statement()
    assert (bill["running"], bill["pods"] <= max_pods_rented) == (0, True)


@pytest.mark.parametrize("cloud_answers, starts", [(False, 1), (True, 2)], ids=["our network", "the pod's"])
async def test_a_silent_pod_is_replaced_only_while_the_cloud_answers(
    lab, mock_engine, monkeypatch, cloud_answers, starts
):
    def add_outage(owner, method, get_cloud):
        """Make a method fail from 1 to 20 minutes after the first training began."""
        original = getattr(owner, method)

        def call(self):
            cloud = get_cloud(self)
            began = cloud.db.execute("SELECT MIN(began) FROM jobs WHERE training > 0").fetchone()[0]
            if began and 60 < cloud.clock.now() - began < 1200:
                raise ConnectionError("the network is unreachable")
            return original(self)

        monkeypatch.setattr(owner, method, call)

    add_outage(MockMachine, "_contact_pod", lambda machine: machine.cloud)
    if not cloud_answers:
        add_outage(MockCloud, "_begin_api_call", lambda cloud: cloud)
    (episode,) = await play(mock_engine())
    assert (episode.status, mock_cloud(lab.home, SPEED).statement()["jobs"]) == ("completed", 1 + starts)


def spawn_worker(lab, *options):
    return lab.spawn("worker", "--provider", "mock", "--set", "provider.speed=100", *options)


@pytest.mark.slow
def test_a_restart_adopts_the_pods_and_their_jobs(lab):
    enqueue(lab.home, 3)
    first = spawn_worker(lab)
    wait_until(lambda: mock_cloud(lab.home, 100).statement()["jobs"] == 3)
    first.kill()
    first.wait()
    assert [pod["state"] for pod in lab.json("pods")] == ["job"] * 3
    assert lab.json("worker", "--once", "--provider", "mock", "--set", "provider.speed=100") == {"finished": 3}
    bill = mock_cloud(lab.home, 100).statement()
    assert (bill["pods"], bill["jobs"], bill["running"], lab.json("pods")) == (3, 3, 0, [])


@pytest.mark.slow
def test_pods_down_saves_a_finished_job_and_touches_no_other_pod(lab):
    enqueue(lab.home, 2)
    cloud = mock_cloud(lab.home, 100)
    for name in ("someone's notebook", "trainwright-of-another-home"):
        asyncio.run(cloud.create(name, Rung(gpu="NVIDIA A40")))
    first = spawn_worker(lab)
    wait_until(lambda: cloud.statement()["jobs"] == 2)
    first.kill()
    first.wait()
    cloud.db.execute("UPDATE pods SET ends = began WHERE job = 'job0-1'")
    assert lab.json("pods", "down") == []
    assert len(asyncio.run(cloud.list())) == 2
    assert lab.json("worker", "--once", "--provider", "mock", "--set", "provider.speed=300") == {"finished": 2}
    assert sorted(row[0] for row in cloud.db.execute("SELECT key FROM jobs")) == ["job0-1", "job1-1", "job1-1"]


def test_ctrl_c_leaves_no_pod_and_max_pods_holds(lab):
    enqueue(lab.home, 6)
    process = spawn_worker(lab, "--max-pods", "2")
    wait_until(lambda: mock_cloud(lab.home, 100).statement()["jobs"] == 2)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    bill = mock_cloud(lab.home, 100).statement()
    assert (process.returncode, bill["pods"], bill["running"]) == (130, 2, 0)


async def test_scores_follow_the_settings_and_repeat_from_the_seed(lab):
    async def play_with_rate(rate, *settings):
        policy = Script(edit("learning_rate = 1e-05", f"learning_rate = {rate}"), SUBMIT)
        one_gpu = 'provider.ladder=[{gpu="NVIDIA A40"}]'
        return await lab.episode(policy, "provider.type=mock", f"provider.speed={SPEED}", one_gpu, *settings)

    too_low, good, too_high = [await play_with_rate(rate) for rate in (1e-6, 3e-4, 1e-2)]
    assert too_high.post < too_low.post == pytest.approx(too_low.pre, abs=0.12)
    assert good.uplift > 0.15

    shutil.copytree("weak", "elsewhere/weak")
    shutil.copy("task.toml", "elsewhere")
    again = await play_with_rate(3e-4, "home=another", "task=elsewhere/task.toml")
    assert again.settings.base_model != good.settings.base_model
    assert (again.pre, again.result.scores, again.result.trained) == (good.pre, good.result.scores, good.result.trained)


def test_the_benchmark_measures_each_rung_and_prints_a_ladder_that_is_valid_config(lab):
    gpu_tables = {name: json.dumps(gpu).replace(":", " =").replace('"', "") for name, gpu in GPUS.items()}
    config = lab.folder / "trainwright.toml"
    config.write_text(
        f"[provider]\ntype = 'mock'\nspeed = {SPEED}\nstragglers = 0\njob_minutes = [6, 6]\n"
        "ladder = [{ gpu = 'cheap' }, { gpu = 'fast' }, { gpu = 'none' }]\n[provider.gpus]\n"
        + "".join(f"{name} = {table}\n" for name, table in gpu_tables.items())
    )
    report = lab.json("benchmark", "--task", "calc_chain:small")
    assert report["simulated"]
    assert [m["seconds"] and round(m["seconds"] / 60) for m in report["measures"]] == [13, 13, 4, 4, None, None]
    assert report["measures"][2]["usd"] == pytest.approx(4 / 60, rel=0.05)
    config.write_text("[provider]\ntype = 'mock'" + lab.cli("benchmark")[1].partition("[provider]")[2])
    assert [rung["gpu"] for rung in tw.load_settings().provider.ladder] == ["fast", "cheap"]
    assert "has no ladder" in lab.json("benchmark", "--provider", "local", code=2)["error"]


@pytest.mark.slow
def test_cloud_faults_and_killed_workers_lose_no_job_and_leak_no_pod(folder):
    assert_nothing_lost_or_leaked(run_with_chaos(folder / "runs", jobs=120, kills=5, seed=0), 120)


class TestOrdered(testing.LadderSuite):
    plugin = Ordered


class TestCheapestPerJob(testing.LadderSuite):
    plugin = CheapestPerJob
