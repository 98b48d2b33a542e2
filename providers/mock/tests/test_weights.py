"""Tests that the fleet keeps finished training, and sends weights back to a pod to be scored."""

import asyncio
import base64
import math
import subprocess
import sys
import tarfile

import pytest

import trainwright as tw
from clouds import bundle, eventually
from stand_ins import SUBMIT, Script
from trainwright_fleet import BadHost, Fleet, pack_kit, pack_weights
from trainwright_mock.cloud import MockCloud, MockMachine
from trainwright_mock.config import MockConfig

WEIGHTS = b"the trained weights"
SETTINGS = ("provider.type=with_weights", "provider.speed=2000", 'provider.ladder=[{gpu="NVIDIA A40"}]')


class CloudWithWeights:
    """A plugin with a provider on the mock cloud whose jobs leave weights, and whose results count as real.

    A job that trains is evaluating from its start. It ends only if `evaluation_hangs` is false.
    """

    def __init__(self):
        self.evaluation_hangs = True
        self.sends_files = True
        """If false, the machines are like those of a third party that has not implemented `send_weights`."""
        self.fetches_only_ended_jobs = False
        self.bundles = {}
        self.sent_weights = []
        self.cloud = None

    def trainings_started(self):
        keys = [row["key"] for row in self.cloud.db.execute("SELECT key FROM jobs")]
        return sum(self.bundles[key].trains for key in keys)

    def lose_pods(self):
        self.cloud.db.execute("UPDATE pods SET dies = MIN(dies, ?)", (self.cloud.clock.now(),))

    @tw.hookimpl
    def register_providers(self, register):
        plugin = self

        class Backend(MockCloud):
            async def connect(self, pod):
                machine_class = MachineThatSendsFiles if plugin.sends_files else MachineWithWeights
                return machine_class(plugin, int(pod.id))

        class Provider(Fleet):
            name = "with_weights"
            Config = MockConfig

            def backend(self):
                plugin.cloud = Backend(self.config, self.folder)
                return plugin.cloud

        register(Provider)


class MachineWithWeights(MockMachine):
    def __init__(self, plugin, pod_id):
        super().__init__(plugin.cloud, pod_id)
        self.plugin = plugin

    async def start(self, key, bundle, seconds):
        self.plugin.bundles[key] = bundle
        await super().start(key, bundle, seconds)
        if bundle.trains and self.plugin.evaluation_hangs:
            self.cloud.db.execute("UPDATE pods SET ends = ?, result = NULL WHERE job = ?", (math.inf, key))

    async def poll(self, key):
        progress = await super().poll(key)
        if progress and self.plugin.bundles[key].trains:
            await asyncio.sleep(0.01)  # This holds the pod's job back, so that the test can act before its deadline.
            return tw.Progress(stage="evaluating")
        return progress

    async def fetch(self, key, folder):
        is_running = await super().poll(key) is not None
        if is_running and self.plugin.fetches_only_ended_jobs:
            raise BadHost("the job has not ended")
        await super().fetch(key, folder)
        if self.plugin.bundles[key].trains:
            folder.adapter.mkdir()
            (folder.adapter / "model.bin").write_bytes(WEIGHTS)
            (folder.outputs / "trained.json").write_text(tw.Trained(seconds=60, tokens=100).model_dump_json())


class MachineThatSendsFiles(MachineWithWeights):
    async def send_weights(self, key, folder):
        self.plugin.sent_weights.append((folder / "model.bin").read_bytes())
        return True


@pytest.fixture
def plugin(lab):
    # A pod cannot read a model's folder, so the task uses a model with a Hub name.
    (lab.folder / "task.toml").write_text("family = 'calc_chain'\neval_items = 16\n")
    return CloudWithWeights()


async def play(lab, plugin, *settings):
    registry = tw.Registry([plugin])
    # With a long deadline and a large budget, only the test can end a job whose evaluation hangs.
    generous = ("provider.overhead_minutes=100000", "budget.episode_usd=10000")
    async with lab.engine(*SETTINGS, *generous, *settings, registry=registry) as engine:
        return await engine.run_episode(engine.task(), Script(SUBMIT), 0)


async def play_until_training_is_saved(lab, plugin):
    playing = asyncio.create_task(play(lab, plugin))
    await eventually(lambda: playing.done() or list(lab.home.glob("providers/*/jobs/*/saved_training")))
    assert not playing.done(), playing.result().error
    return playing


async def cancel_during_evaluation(lab, plugin):
    playing = await play_until_training_is_saved(lab, plugin)
    playing.cancel()
    await asyncio.gather(playing, return_exceptions=True)


@pytest.mark.parametrize("sends_files", [True, False], ids=["as files", "inline"])
async def test_a_pod_that_is_lost_while_evaluating_repeats_only_the_evaluation(lab, plugin, sends_files):
    plugin.sends_files = sends_files
    playing = await play_until_training_is_saved(lab, plugin)
    plugin.lose_pods()
    episode = await playing
    assert (episode.status, plugin.trainings_started()) == ("completed", 1), episode.error
    assert plugin.cloud.statement()["running"] == 0
    (evaluation,) = (sent for sent in plugin.bundles.values() if sent.adapter_of)
    if sends_files:
        assert (plugin.sent_weights, evaluation.adapter) == ([WEIGHTS], {})
    else:
        assert evaluation.adapter == {"model.bin": base64.b64encode(WEIGHTS).decode()}


async def test_a_job_that_is_cancelled_while_evaluating_is_not_trained_again(lab, plugin):
    await cancel_during_evaluation(lab, plugin)
    assert plugin.cloud.statement()["running"] == 0
    episode = await play(lab, plugin)
    assert (episode.status, plugin.trainings_started(), plugin.sent_weights) == ("completed", 1, [WEIGHTS])
    assert not list(lab.home.glob("providers/*/cancelled/*"))


async def test_finished_weights_are_scored_beyond_the_episodes_budget_but_not_the_homes(lab, plugin):
    await cancel_during_evaluation(lab, plugin)
    pods_rented = plugin.cloud.statement()["pods"]
    capped = await play(lab, plugin, "budget.total_usd=0.01")
    assert (capped.status, plugin.cloud.statement()["pods"]) == ("over_budget", pods_rented)
    poor = await play(lab, plugin, "budget.episode_usd=0.0001")
    assert (poor.status, plugin.trainings_started()) == ("completed", 1), poor.error
    assert poor.cost_usd > 0.0001


@pytest.mark.parametrize(
    "split, budget, fault",
    [
        ("hidden", {"episode_usd": 0.0001}, None),
        ("test", {"episode_usd": 0.0001}, None),
        ("dev", {"episode_usd": 0.0001}, "episode_budget"),
        ("hidden", {"run_usd": 0.01}, "over_budget"),
    ],
)
def test_only_a_final_scoring_is_exempt_and_only_from_the_episodes_budget(lab, split, budget, fault):
    evaluation = bundle().model_copy(update={"adapter_of": "training", "split": split})
    home = tw.Home(lab.home)
    home.queue.join("scoring", "nobody", "mock", evaluation, tw.Payer(episode="episode", run="run", budget=budget))
    lab.json("worker", "--once", "--provider", "mock", "--set", "provider.speed=5000", "--set", SETTINGS[2])
    result = home.queue.status("scoring")
    home.close()
    assert (result.fault and result.fault.kind) == fault


async def test_a_machine_that_can_fetch_only_an_ended_job_still_works(lab, plugin):
    plugin.evaluation_hangs = False
    plugin.fetches_only_ended_jobs = True
    episode = await play(lab, plugin)
    assert (episode.status, plugin.trainings_started()) == ("completed", 1), episode.error


def test_a_kit_accepts_weights_only_if_they_arrive_whole(folder):
    weights, archive, kit = folder / "weights", folder / "weights.tar", folder / "kit.pyz"
    (weights / "shards").mkdir(parents=True)
    (weights / "config.json").write_text("{}")
    (weights / "shards/1.bin").write_bytes(WEIGHTS * 100_000)
    count = pack_weights(weights, archive)
    kit.write_bytes(pack_kit(bundle(), sys.executable).content)

    def receive(content):
        command = [sys.executable, "-S", kit, folder / "node", "receive_weights", "key", str(count)]
        return subprocess.run(command, input=content, capture_output=True).returncode

    with tarfile.open(archive) as tar:
        between_files = tar.getmembers()[1].offset
    content = archive.read_bytes()
    job = folder / "node/jobs/key"
    for cut in (between_files, len(content) // 2):
        assert (receive(content[:cut]), list(job.iterdir())) == (1, [])
    assert receive(content) == 0
    assert (job / "weights/shards/1.bin").read_bytes() == WEIGHTS * 100_000
