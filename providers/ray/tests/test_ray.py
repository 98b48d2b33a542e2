"""Tests of the provider `ray` on a real cluster.

The first test starts the cluster in a network namespace, and runs this file's other tests inside that namespace.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import ray_cluster
from experimenting import check_episode
from installing import run
from lab import alive, wait_until
from long_jobs import LongJobChecks
from trainwright import InfrastructureFault, testing
from trainwright_ray import RayProvider

ADDRESS = os.environ.get("RAY_ADDRESS")
CONTROL_FOLDER = Path.cwd()
"""The folder in which `ray_cluster` looks for requests to kill a node."""
INSIDE = bool(os.environ.get("IN_RAY_NAMESPACE"))
CONFIG = {"python": sys.executable, "address": ADDRESS}
RUN = ("run", "--provider", "ray", *(f"--set=provider.{key}={value}" for key, value in CONFIG.items()))

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def outside_namespace(test):
    return None if INSIDE else test


def inside_namespace(test):
    return test if INSIDE else None


@outside_namespace
@pytest.mark.skipif(not ray_cluster.can_isolate(), reason="no network namespace can be made here")
def test_the_other_tests_pass_on_an_isolated_cluster(toy):
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "slow", "-p", "no:cacheprovider", __file__]
    with tempfile.TemporaryDirectory() as home:  # Ray's sockets need a short path.
        variables = {"HOME": home, "RAY_TMPDIR": home, "STAND_IN_SIGNALS": home, "MODEL": toy}
        command = ray_cluster.isolated(sys.executable, ray_cluster.__file__, *tests)
        assert "17 passed" in run(*command, IN_RAY_NAMESPACE="1", HF_HUB_OFFLINE="1", **variables)


@inside_namespace
class TestConformance(LongJobChecks, testing.ProviderSuite):
    plugin = RayProvider
    config = CONFIG

    def test_a_job_whose_node_is_lost_resumes_from_its_checkpoint(self):
        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            node = await self.wait_for_checkpoint(provider, handle)
            (CONTROL_FOLDER / f"lose-{node}").touch()
            with pytest.raises(InfrastructureFault, match="Ray task failed"):
                await self.finish(provider, handle)
            await provider.cancel(handle)
            await self.check_that_it_resumes(provider, await provider.start(bundle, "key-2"))

        self.drive(check(self.provider(), self.interruptible_bundle()))

    def test_a_checkpoint_that_was_saved_just_before_a_crash_reaches_a_restarted_controller(self):
        async def check(first, restarted, bundle):
            await first.start(bundle, "key-1")
            handle = await restarted.start(bundle, "key-1")
            assert (await self.finish(restarted, handle)).fault.kind == "unexplained"
            await restarted.cancel(handle)
            await self.check_that_it_resumes(restarted, await restarted.start(bundle, "key-2"))

        self.drive(check(self.provider(), self.provider(), self.interruptible_bundle(crashes=True)))

    def test_a_checkpoint_that_cannot_be_copied_does_not_change_the_result(self):
        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            assert (await self.finish(provider, handle)).fault.kind == "unexplained"
            await provider.cancel(handle)

        (self.folder / "unfinished").write_text("This file is in the way of the checkpoint's folder.")
        self.drive(check(self.provider(), self.interruptible_bundle(crashes=True)))


@inside_namespace
def test_real_torch_jobs_run_as_experiments(lab):
    Path("trainwright.toml").write_text("task = 'task.toml'\n")
    task = f"family = 'calc_chain'\neval_items = 8\nmax_jobs = 2\nmodels = [{json.dumps(os.environ['MODEL'])}]\n"
    Path("task.toml").write_text(task + "[limits]\nmax_steps = 1\nmax_batch_size = 8\n")
    episode = lab.json(*RUN, "--set", "inner.device=cpu", "--set", "evaluator.device=cpu")
    check_episode(episode)
    assert Path(episode["path"], "adapter/adapter_model.safetensors").is_file()


@inside_namespace
def test_a_controller_outside_the_cluster_connects_as_a_client(lab):
    process = lab.spawn(*RUN, "--set", f"provider.address=ray://127.0.0.1:{ray_cluster.CLIENT_PORT}")
    out, err = process.communicate(timeout=200)
    assert json.loads(out)["status"] == "completed", out + err


@inside_namespace
def test_a_request_that_no_node_can_meet_is_an_error(lab):
    episode = lab.json(*RUN, "--set", "provider.gpus=4", code=1)
    assert "no node of the Ray cluster has 1 CPU and 4 GPU; the most on any is 1 CPU, 1 GPU" in episode["error"]


@inside_namespace
def test_a_job_survives_a_killed_controller_and_then_the_loss_of_its_node(lab):
    lab.signals = Path.home()  # The stand-ins on the nodes write their signals here.
    for earlier_arrivals in lab.signals.glob("*.count"):
        earlier_arrivals.unlink()
    lab.hold("train")
    first = lab.spawn(*RUN)
    (pid,) = wait_until(lambda: lab.arrivals("train"))
    first.kill()
    runner = psutil.Process(pid)
    second = lab.spawn(*RUN)
    variables = runner.environ()
    assert variables["CUDA_VISIBLE_DEVICES"] == "0"
    wait_until(lambda: (lab.home / "trainwright.log").read_text().count("job_claimed") == 3)
    assert lab.arrivals("train") == [pid]
    (CONTROL_FOLDER / f"lose-{variables['NODE']}").touch()
    _, other = wait_until(lambda: len(lab.arrivals("train")) == 2 and lab.arrivals("train"))
    assert psutil.Process(other).environ()["NODE"] != variables["NODE"]
    wait_until(lambda: not alive(runner), 60)
    lab.release("train")
    assert json.loads(second.communicate(timeout=120)[0])["status"] == "completed"
    assert len(lab.arrivals("evaluate")) == 1
