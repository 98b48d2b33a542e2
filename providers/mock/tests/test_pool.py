"""The core's pool and ladder, on the mock cloud."""

import asyncio
import json
import shutil
import signal
import types

import pytest

import trainwright as tw
from chaos import assert_sound, storm
from clouds import enqueue, eventually, mock_cloud
from lab import wait_until
from stand_ins import SUBMIT, Script, edit
from trainwright import testing
from trainwright_fleet.ladders import CheapestPerJob, Ordered
from trainwright_mock import cloud as simulation

SPEED = 5000
CARDS = {"cheap": {"usd_per_hour": 0.3, "pace": 0.5}, "dear": {"usd_per_hour": 0.5, "pace": 2, "memory_gb": 48}}


@pytest.fixture
def mock(lab):
    """An engine on a cloud of two cards, with these provider keys."""

    def engine(*plugins, cards=None, **keys):
        gpus = {name: card | (cards or {}).get(name, {}) for name, card in CARDS.items()}
        table = {"type": "mock", "speed": SPEED, "gpus": gpus, "ladder": [{"gpu": name} for name in CARDS], **keys}
        return tw.Engine(tw.Settings(home=lab.home, provider=table), registry=tw.Registry(plugins))

    return engine


async def play(engine, count=1, spec=None, first=0):
    async with engine:
        task = engine.task(spec)
        await engine.rehearse(task, engine.policy(task, 0))  # One probe then serves all.
        seeds = range(first, first + count)
        return await asyncio.gather(*(engine.run_episode(task, engine.policy(task, seed), seed) for seed in seeds))


def rented(lab):
    return [dict(row) for row in mock_cloud(lab.home, SPEED).db.execute("SELECT * FROM pods")]


async def test_pods_are_kept_warm_within_the_limit_and_the_ledger_is_the_bill(lab, mock):
    episodes = await play(engine := mock(max_pods=3, idle_minutes=25), 12)
    assert {(e.status, e.simulated, e.result.simulated) for e in episodes} == {("completed", True, True)}
    pods, bill = rented(lab), mock_cloud(lab.home, SPEED).statement()
    assert max(sum(p["created"] <= q["created"] < p["dies"] for p in pods) for q in pods) == 3
    assert (bill["running"], bill["jobs"]) == (0, 13)
    assert len(pods) < 6
    ledger = engine.home.ledger
    assert (ledger.total_usd(), ledger.total_usd(simulated=True)) == (0, pytest.approx(bill["usd"], rel=0.01))
    kinds = {row["kind"]: row for row in ledger.by("kind")}
    assert kinds["pod_job"]["seconds"] == pytest.approx(bill["job_seconds"] + 13 * 60, rel=0.02)
    assert kinds["pod_boot"]["seconds"] == pytest.approx(120 * len(pods), rel=0.25)
    assert episodes[0].cost_usd == pytest.approx(0.6 * (episodes[0].train_seconds + 60) / 3600, rel=0.02)


async def test_an_idle_pod_is_deleted_while_the_worker_goes_on(lab, mock):
    async with mock() as engine:
        await engine.baselines(engine.task())
        await eventually(lambda: not mock_cloud(lab.home, SPEED).statement()["running"])
    (pod,) = rented(lab)
    assert 120 <= pod["dies"] - pod["ends"] <= 200


@pytest.mark.parametrize(
    "keys, gpu",
    [
        ({}, "cheap"),
        ({"cards": {"cheap": {"in_stock": 0}}}, "dear"),
        ({"cards": {"cheap": {"memory_gb": 16}}}, "dear"),
        ({"ladder": [{"gpu": "cheap", "max_usd_per_hour": 0.59}, {"gpu": "dear"}]}, "dear"),
        ({"ladder": [{"gpu": "unheard of"}, {"gpu": "dear", "cloud": "COMMUNITY"}]}, "dear"),
    ],
)
async def test_the_first_rung_that_fits_and_is_in_stock_is_taken(lab, mock, keys, gpu):
    await play(mock(**keys), spec="calc_chain:standard")
    assert {pod["gpu"] for pod in rented(lab)} == {gpu}


async def test_cheapest_per_job_learns_that_the_dearer_card_is_cheaper(lab, mock):
    for first, gpu in enumerate(CARDS):
        await play(mock(ladder=[{"gpu": gpu}]), first=first)
    await play(mock(strategy="cheapest_per_job"), first=2)
    assert rented(lab)[-1]["gpu"] == "dear"


async def test_a_plugin_can_order_the_ladder(lab, mock):
    class Backwards(tw.Ladder):
        name = "backwards"

        def order(self, rungs):
            return rungs[::-1]

    plugin = types.SimpleNamespace(register_ladders=tw.hookimpl(lambda register: register(Backwards)))
    await play(mock(plugin, strategy="backwards"))
    assert {pod["gpu"] for pod in rented(lab)} == {"dear"}
    with pytest.raises(tw.ConfigError, match="did you mean ordered"):
        await play(mock(strategy="orderd"), first=1)


@pytest.mark.parametrize(
    "keys, cause, most_pods",
    [
        ({"ladder": [{"gpu": "dear", "max_usd_per_hour": 0.5}]}, "2x dear costs $1 an hour", 0),
        ({"cards": {name: {"in_stock": 0} for name in CARDS}, "wait_minutes": 9}, "no pod within 9 minutes", 0),
        ({"faults": {"bad_host": 1}}, "a CUDA operation failed", 6),
        ({"faults": {"stalled_pull": 1}}, "could not be reached for 15 minutes", 6),
    ],
)
async def test_a_cloud_that_cannot_serve_gives_no_reward_and_costs_little(lab, mock, keys, cause, most_pods):
    (episode,) = await play(mock(**keys))
    assert (episode.status, episode.reward, cause in episode.error) == ("infra_failed", None, True), episode.error
    bill = mock_cloud(lab.home, SPEED).statement()
    assert (bill["running"], bill["pods"] <= most_pods) == (0, True)


@pytest.mark.parametrize("cloud_answers, starts", [(False, 1), (True, 2)], ids=["our network", "the pod's"])
async def test_a_silent_pod_is_replaced_only_while_the_cloud_answers(lab, mock, monkeypatch, cloud_answers, starts):
    def cut(owner, name, cloud_of):
        def call(self):
            cloud = cloud_of(self)
            began = cloud.db.execute("SELECT MIN(began) FROM jobs WHERE training > 0").fetchone()[0]
            if began and 60 < cloud.clock.now() - began < 1200:
                raise ConnectionError("the network is unreachable")
            return normal(self)

        normal = getattr(owner, name)
        monkeypatch.setattr(owner, name, call)

    cut(simulation._MockMachine, "_reach", lambda machine: machine._cloud)
    if not cloud_answers:
        cut(simulation.MockCloud, "_admit", lambda cloud: cloud)
    (episode,) = await play(mock())
    assert (episode.status, mock_cloud(lab.home, SPEED).statement()["jobs"]) == ("completed", 1 + starts)


def worker(lab, *options):
    return lab.spawn("worker", "--provider", "mock", "--set", "provider.speed=100", *options)


def test_a_restart_adopts_the_pods_and_their_jobs(lab):
    enqueue(lab.home, 3)
    first = worker(lab)
    wait_until(lambda: mock_cloud(lab.home, 100).statement()["jobs"] == 3)
    first.kill()
    first.wait()
    assert [pod["state"] for pod in lab.json("pods")] == ["job"] * 3
    assert lab.json("worker", "--once", "--provider", "mock", "--set", "provider.speed=100") == {"finished": 3}
    bill = mock_cloud(lab.home, 100).statement()
    assert (bill["pods"], bill["jobs"], bill["running"], lab.json("pods")) == (3, 3, 0, [])


def test_pods_down_saves_a_finished_job_and_touches_no_other_pod(lab):
    enqueue(lab.home, 2)
    cloud = mock_cloud(lab.home, 100)
    for name in ("someone's notebook", "trainwright-of-another-home"):
        asyncio.run(cloud.create(name, tw.fleet.Rung(gpu="NVIDIA A40")))
    first = worker(lab)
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
    process = worker(lab, "--max-pods", "2")
    wait_until(lambda: mock_cloud(lab.home, 100).statement()["jobs"] == 2)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    bill = mock_cloud(lab.home, 100).statement()
    assert (process.returncode, bill["pods"], bill["running"]) == (130, 2, 0)


async def test_scores_follow_the_settings_and_repeat_from_the_seed(lab):
    async def post(rate, *settings):
        policy = Script(edit("learning_rate = 1e-05", f"learning_rate = {rate}"), SUBMIT)
        one_card = 'provider.ladder=[{gpu="NVIDIA A40"}]'
        return await lab.episode(policy, "provider.type=mock", f"provider.speed={SPEED}", one_card, *settings)

    timid, good, wild = [await post(rate) for rate in (1e-6, 3e-4, 1e-2)]
    assert wild.post < timid.post == pytest.approx(timid.pre, abs=0.12)
    assert good.uplift > 0.15

    shutil.copytree("weak", "elsewhere/weak")
    shutil.copy("task.toml", "elsewhere")
    again = await post(3e-4, "home=another", "task=elsewhere/task.toml")
    assert again.settings.base_model != good.settings.base_model
    assert (again.pre, again.result.scores, again.result.trained) == (good.pre, good.result.scores, good.result.trained)


def test_the_benchmark_measures_each_rung_and_ends_in_a_ladder_that_loads(lab):
    cards = {name: json.dumps(card).replace(":", " =").replace('"', "") for name, card in CARDS.items()}
    config = lab.folder / "trainwright.toml"
    config.write_text(
        f"[provider]\ntype = 'mock'\nspeed = {SPEED}\nstragglers = 0\njob_minutes = [6, 6]\n"
        "ladder = [{ gpu = 'cheap' }, { gpu = 'dear' }, { gpu = 'none' }]\n[provider.gpus]\n"
        + "".join(f"{name} = {card}\n" for name, card in cards.items())
    )
    found = lab.json("benchmark", "--task", "calc_chain:small")
    assert found["simulated"]
    assert [m["seconds"] and round(m["seconds"] / 60) for m in found["measures"]] == [13, 13, 4, 4, None, None]
    assert found["measures"][2]["usd"] == pytest.approx(4 / 60, rel=0.05)
    config.write_text("[provider]\ntype = 'mock'" + lab.cli("benchmark")[1].partition("[provider]")[2])
    assert [rung["gpu"] for rung in tw.load_settings().provider.ladder] == ["dear", "cheap"]
    assert "has no ladder" in lab.json("benchmark", "--provider", "local", code=2)["error"]


@pytest.mark.slow
def test_chaos(folder):
    assert_sound(storm(folder / "runs", jobs=120, kills=5, seed=0), 120)


class TestOrdered(testing.LadderSuite):
    plugin = Ordered


class TestCheapestPerJob(testing.LadderSuite):
    plugin = CheapestPerJob
