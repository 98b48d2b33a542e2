"""Tests that the fleet brings checkpoints home, sends them with a retry, and survives any failure of those copies."""

import asyncio
import json
import math
import subprocess
import sys

import pytest

import trainwright as tw
from clouds import bundle, eventually
from stand_ins import SUBMIT, Script
from trainwright_fleet import BadHost, Fleet, pack_kit
from trainwright_mock.cloud import MockCloud, MockMachine
from trainwright_mock.config import MockConfig

CHECKPOINT = b"the state after some steps"
SETTINGS = (
    "provider.type=with_checkpoints",
    "provider.speed=2000",
    'provider.ladder=[{gpu="NVIDIA A40"}]',
    "provider.overhead_minutes=100000",
    "budget.episode_usd=10000",
)


class CloudWithCheckpoints:
    """A plugin with a provider on the mock cloud whose jobs have checkpoints, and whose results count as real."""

    def __init__(self):
        self.trains_until_resumed = True
        """If true, a job ends only if it has been offered a checkpoint."""
        self.trouble = None
        """An exception for every copy to raise halfway, or "hang"."""
        self.fetches = 0
        self.sent = []
        self.cloud = None

    async def cause_trouble(self):
        if self.trouble == "hang":
            await asyncio.Event().wait()
        if self.trouble:
            raise self.trouble

    def lose_pods(self):
        self.cloud.db.execute("UPDATE pods SET dies = MIN(dies, ?)", (self.cloud.clock.now(),))

    @tw.hookimpl
    def register_providers(self, register):
        plugin = self

        class Backend(MockCloud):
            async def connect(self, pod):
                return MachineWithCheckpoints(plugin, int(pod.id))

        class Provider(Fleet):
            name = "with_checkpoints"
            Config = MockConfig

            def backend(self):
                plugin.cloud = Backend(self.config, self.folder)
                return plugin.cloud

        register(Provider)


class MachineWithCheckpoints(MockMachine):
    def __init__(self, plugin, pod_id):
        super().__init__(plugin.cloud, pod_id)
        self.plugin = plugin
        self.trains = False

    async def send_checkpoint(self, key, checkpoint):
        self.plugin.sent.append(checkpoint.read_bytes())
        await self.plugin.cause_trouble()

    async def start(self, key, bundle, seconds):
        await super().start(key, bundle, seconds)
        self.trains = bundle.trains
        if bundle.trains and self.plugin.trains_until_resumed and not self.plugin.sent:
            self.cloud.db.execute("UPDATE pods SET ends = ?, result = NULL WHERE job = ?", (math.inf, key))

    async def poll(self, key):
        progress = await super().poll(key)
        return tw.Progress(stage="training", seconds_left=60) if progress and self.trains else progress

    async def fetch_checkpoint(self, key, target):
        self.plugin.fetches += 1
        target.write_bytes(CHECKPOINT[:5])
        await self.plugin.cause_trouble()
        target.write_bytes(CHECKPOINT)
        return True

    async def fetch(self, key, folder):
        await super().fetch(key, folder)
        if self.trains:
            folder.adapter.mkdir()
            (folder.adapter / "model.bin").write_bytes(b"weights")


@pytest.fixture
def plugin(lab):
    # A pod cannot read a model's folder, so the task uses a model with a Hub name.
    (lab.folder / "task.toml").write_text("family = 'calc_chain'\neval_items = 16\n")
    return CloudWithCheckpoints()


async def play(lab, plugin, *settings):
    async with lab.engine(*SETTINGS, *settings, registry=tw.Registry([plugin])) as engine:
        return await engine.run_episode(engine.task(), Script(SUBMIT), 0)


async def play_until_checkpoint(lab, plugin):
    playing = asyncio.create_task(play(lab, plugin))
    await eventually(lambda: playing.done() or list(lab.home.glob("unfinished/*/checkpoint.tar")))
    assert not playing.done(), playing.result().error
    return playing


async def interrupt_after_checkpoint(lab, plugin):
    playing = await play_until_checkpoint(lab, plugin)
    playing.cancel()
    await asyncio.gather(playing, return_exceptions=True)


def check_finished(lab, plugin, episode, trainings):
    """Check that the job was started this often and completed, and that no pod or file is left."""
    (started,) = plugin.cloud.db.execute("SELECT COUNT(*) FROM jobs WHERE training > 0").fetchone()
    assert (episode.status, started, plugin.cloud.statement()["running"]) == ("completed", trainings, 0), episode.error
    assert not [*lab.home.glob("unfinished/*"), *lab.home.glob("providers/*/jobs/*")]


async def test_a_lost_pods_job_resumes_from_the_last_checkpoint_that_arrived_whole(lab, plugin):
    playing = await play_until_checkpoint(lab, plugin)
    plugin.trouble, fetches = ConnectionError("the connection dropped"), plugin.fetches
    await eventually(lambda: plugin.fetches > fetches)
    plugin.lose_pods()
    check_finished(lab, plugin, await playing, trainings=2)
    assert plugin.sent == [CHECKPOINT]


async def test_a_job_whose_worker_was_stopped_resumes_under_the_next_worker(lab, plugin):
    await interrupt_after_checkpoint(lab, plugin)
    check_finished(lab, plugin, await play(lab, plugin), trainings=2)
    assert plugin.sent == [CHECKPOINT]


@pytest.mark.parametrize("trouble", [BadHost("the disk is full"), "hang"], ids=["fails", "hangs"])
async def test_a_fetch_that_goes_wrong_costs_neither_the_job_nor_a_pod(lab, plugin, trouble):
    plugin.trains_until_resumed, plugin.trouble = False, trouble
    before = asyncio.all_tasks()
    check_finished(lab, plugin, await play(lab, plugin), trainings=1)
    assert plugin.fetches and asyncio.all_tasks() == before


@pytest.mark.parametrize("trouble", [BadHost("the disk is full"), "hang"], ids=["fails", "hangs"])
async def test_a_job_whose_checkpoint_cannot_be_sent_starts_without_it(lab, plugin, trouble):
    await interrupt_after_checkpoint(lab, plugin)
    plugin.trouble = trouble
    short_jobs = ("provider.overhead_minutes=0.01", "provider.job_minutes=[0.1, 0.1]", "provider.speed=500")
    episode = await play(lab, plugin, *short_jobs, "provider.job_overhead_minutes=0.01")
    check_finished(lab, plugin, episode, trainings=2)
    assert plugin.sent == [CHECKPOINT]


def test_a_kit_accepts_a_checkpoint_only_whole_and_only_before_the_job_starts(folder):
    kit, job = folder / "kit.pyz", tw.JobFolder(folder / "node/jobs/key")
    kit.write_bytes(pack_kit(bundle(), sys.executable).content)

    def run(command, *arguments, content=b""):
        command = [sys.executable, "-S", kit, folder / "node", command, "key", *map(str, arguments)]
        process = subprocess.run(command, input=content, capture_output=True)
        return None if process.returncode else process.stdout

    assert run("receive_checkpoint", len(CHECKPOINT), content=CHECKPOINT[:5]) is None
    assert (list(job.checkpoints.iterdir()), run("checkpoint_version")) == ([], b"null\n")
    run("receive_checkpoint", len(CHECKPOINT), content=CHECKPOINT)
    job.bundle.touch()
    run("receive_checkpoint", 5, content=b"older")
    size, modified = json.loads(run("checkpoint_version"))
    assert (size, job.checkpoint.read_bytes()) == (len(CHECKPOINT), CHECKPOINT)
    assert (run("read_checkpoint", modified), run("read_checkpoint", modified - 1)) == (CHECKPOINT, None)


async def test_waiting_jobs_share_one_copy_of_their_data_and_fail_if_it_is_lost(lab, plugin):
    small = await asyncio.to_thread(bundle)
    files = {**small.job.files, "train.jsonl": "x" * 2**20}
    large = small.model_copy(update={"job": small.job.model_copy(update={"files": files})})
    provider = tw.Registry().get("provider", "mock")(MockConfig(speed=5000, max_pods=1), lab.home)
    try:
        handles = [await provider.start(large, f"key-{number}") for number in range(3)]
        (stored,) = (path for path in lab.home.rglob("*") if path.is_file() and b"x" * 2**20 in path.read_bytes())
        stored.unlink()
        async with asyncio.timeout(60):
            while await provider.poll(handles[-1]):
                await asyncio.sleep(0.01)
        assert "holds a job's data" in (await provider.collect(handles[-1], lab.folder / "outputs")).fault.message
    finally:
        await provider.close()
