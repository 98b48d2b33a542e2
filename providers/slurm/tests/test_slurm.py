"""Tests of the provider `slurm` against a real Slurm cluster on loopback."""

import asyncio
import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import slurm_cluster
from clouds import eventually
from lab import TASK, wait_until
from long_jobs import LongJobChecks
from stand_ins import SUBMIT, Script
from trainwright import testing
from trainwright_slurm import SlurmProvider

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not slurm_cluster.can_run(), reason="Slurm cannot run here")]

TAKE_THE_WHOLE_NODE = ("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap")


@pytest.fixture(scope="module")
def shared_cluster():
    with contextlib.closing(slurm_cluster.SlurmCluster()) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def cluster(shared_cluster, lab, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(shared_cluster.config))
    with Path("trainwright.toml").open("a") as config:
        config.write("[provider]\ntype = 'slurm'\npoll_seconds = 0.3\n")
    yield shared_cluster
    shared_cluster.wait_until_idle()


class TestConformance(LongJobChecks, testing.ProviderSuite):
    plugin = SlurmProvider
    config = {"poll_seconds": 0.3}

    @pytest.mark.parametrize("trouble", ["preemption", "node failure"])
    def test_the_clusters_faults_are_not_the_jobs_and_the_next_try_resumes(self, cluster, trouble):
        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            await self.wait_for_checkpoint(provider, handle)
            if trouble == "preemption":
                cluster.call(*TAKE_THE_WHOLE_NODE, "true")
            else:
                cluster.call("scontrol", "update", "nodename=node", "state=down", "reason=test")
            fault = (await self.finish(provider, handle)).fault
            cluster.call("scontrol", "update", "nodename=node", "state=resume")
            assert fault.kind == "infrastructure"
            assert ("preempted" if trouble == "preemption" else "node failed") in fault.message
            await provider.cancel(handle)
            await self.check_that_it_resumes(provider, await provider.start(bundle, "key-2"))

        self.drive(check(self.provider(), self.interruptible_bundle()))

    def test_a_crash_of_the_job_itself_is_not_excused(self):
        async def check(provider, bundle):
            assert (await self.finish(provider, await provider.start(bundle, "key-1"))).fault.kind == "unexplained"

        self.drive(check(self.provider(), self.interruptible_bundle(crashes=True)))

    def test_cancelling_during_the_submission_leaves_nothing_queued(self, cluster):
        async def check(provider, bundle):
            starting = asyncio.create_task(provider.start(bundle, "key-1"))
            await eventually(lambda: (self.folder / "provider/jobs/key-1").exists())
            assert starting.cancel()
            await asyncio.wait([starting])
            assert (cluster.queue(), await provider.recover()) == ([], {})

        slow_sbatch = self.folder / "sbatch"
        slow_sbatch.write_text(f'#!/bin/sh\nsleep 1\nexec {shutil.which("sbatch")} "$@"\n')
        slow_sbatch.chmod(0o755)
        os.environ["PATH"] = f"{self.folder}:{os.environ['PATH']}"
        self.drive(check(self.provider(), self.bundle(trainer={"type": "toy", "seconds": 120})))

    def test_a_controller_that_died_just_after_submitting_does_not_submit_again(self, cluster):
        async def check(first, restarted, bundle):
            await first.start(bundle, "key-1")
            next(self.folder.glob("provider/jobs/key-1/submitted")).unlink()
            await restarted.start(bundle, "key-1")
            assert sorted(cluster.queue()) == ["PENDING", "RUNNING"]

        cluster.call(*TAKE_THE_WHOLE_NODE, "sleep 100")
        wait_until(lambda: cluster.queue() == ["RUNNING"])
        self.drive(check(self.provider(), self.provider(), self.bundle()))


def test_a_real_torch_episode(lab, cluster, toy):
    lab.run_real_torch_episode(toy)
    assert cluster.queue() == []


def test_a_job_gets_its_resources_and_no_secret_and_survives_a_killed_controller(lab, cluster, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-a-secret-key")
    monkeypatch.setenv("HF_TOKEN", "hf_a_secret_token")
    keys = ("account=physics", "gpu_type=a40", "time_limit_minutes=42", "setup=['export FROM_SETUP=yes']")
    command = ("run", *(f"--set=provider.{key}" for key in keys))
    lab.hold("train")
    first = lab.spawn(*command)
    (runner,) = wait_until(lambda: lab.arrivals("train"))
    first.kill()
    variables = psutil.Process(runner).environ()
    assert (variables["FROM_SETUP"], {"TINKER_API_KEY", "HF_TOKEN"} & set(variables)) == ("yes", set())
    assert (
        cluster.call("squeue", "-h", "-t", "running", "--format=%P %a %l %b") == "normal physics 42:00 gres:gpu:a40:1"
    )
    lab.release("train")
    assert lab.json(*command)["status"] == "completed"
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate"))) == (1, 1)


async def test_waiting_in_the_queue_is_not_the_jobs_time(lab, cluster):
    Path("task.toml").write_text(TASK + "[limits]\ntrain_seconds = 4\n")
    stages = []
    async with lab.engine(on_progress=lambda _, progress: stages.append(progress.stage)) as engine:
        await engine.baselines(engine.task())
        cluster.call(*TAKE_THE_WHOLE_NODE, "sleep 100")
        await eventually(lambda: cluster.queue() == ["RUNNING"])
        playing = asyncio.create_task(engine.run_episode(engine.task(), Script(SUBMIT), 0))
        await eventually(lambda: "PENDING" in cluster.queue())
        await asyncio.sleep(5)
        cluster.call("scancel", "--partition=urgent")
        assert (await playing).status == "completed"
    assert any("Slurm's queue" in stage for stage in stages)
    assert not any("(None)" in stage for stage in stages)


def test_ctrl_c_leaves_nothing_queued(lab, cluster):
    cluster.call(*TAKE_THE_WHOLE_NODE, "sleep 100")
    process = lab.spawn("run")
    wait_until(lambda: "PENDING" in cluster.queue() and "RUNNING" in cluster.queue())
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert cluster.queue() == ["RUNNING"]


@pytest.fixture
def own_cluster(cluster, monkeypatch):
    """Replace the shared cluster. After its controller restarts, Slurm 22.05 can count free GPUs as used for good."""
    with contextlib.closing(slurm_cluster.SlurmCluster()) as own:
        monkeypatch.setenv("SLURM_CONF", str(own.config))
        yield own
        own.wait_until_idle()


def test_a_job_outlasts_an_outage_of_slurms_controller(lab, own_cluster):
    lab.hold("train")
    process = lab.spawn("run")
    wait_until(lambda: lab.arrivals("train"))
    own_cluster.stop_controller()
    try:
        next(line for line in process.stderr if "Slurm does not answer" in line)
    finally:
        own_cluster.start_controller()
    lab.release("train")
    assert (process.wait(120), len(lab.arrivals("train"))) == (0, 1)


@pytest.mark.parametrize(
    "setting, cause", [("python=/no/python", "check provider.python"), ("partition=typo", "invalid partition")]
)
def test_a_mistake_in_the_settings_is_named_and_is_not_the_agents(lab, setting, cause):
    episode = lab.json("run", "--set", f"provider.{setting}", code=1)
    assert episode["status"] == "infra_failed" and cause in episode["error"]


@pytest.mark.parametrize("gpus, code", [(2, 0), (3, 1)])
def test_doctor_asks_slurm_whether_it_would_take_the_job(lab, cluster, gpus, code):
    report = lab.json("doctor", "--config", "trainwright.toml", "--set", f"provider.gpus={gpus}", code=code)
    assert [check["ok"] for check in report["checks"] if check["name"] == "slurm"] == [not code]
    assert cluster.queue() == []


def test_doctor_repeats_each_of_slurms_complaints(lab, cluster):
    report = lab.json("doctor", "--config", "trainwright.toml", "--set", "provider.partition=nope", code=1)
    (detail,) = [check["detail"] for check in report["checks"] if check["name"] == "slurm"]
    assert detail.startswith("sbatch failed: invalid partition specified: nope; allocation failure: Invalid partition")


def test_a_node_that_is_down_is_no_reason_to_refuse_a_run(lab, cluster):
    cluster.call("scontrol", "update", "nodename=node", "state=down", "reason=test")
    try:
        report = lab.json("doctor", "--config", "trainwright.toml", "--set", "provider.gpus=2")
    finally:
        cluster.call("scontrol", "update", "nodename=node", "state=resume")
    assert any("wait for a suitable node" in check["detail"] for check in report["checks"])
    assert cluster.queue() == []
