"""Tests in which each pod's real start command runs on this machine, with OpenSSH's sshd, behind a fake Runpod API."""

import asyncio
import base64
import getpass
import json
import shutil
import sys
from pathlib import Path

import asyncssh
import pytest

from clouds import bundle, eventually
from experimenting import check_episode
from fake_runpod import KEY, FakeRunpod, FastClock
from lab import install, wait_until
from long_jobs import LongJobChecks
from trainwright import testing
from trainwright_fleet import BadHost, Rung
from trainwright_runpod import RunpodProvider
from trainwright_runpod.backend import RunpodBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("sshd"), reason="OpenSSH's sshd is not on the PATH"),
]

CONFIG = {"python": sys.executable, "ssh_user": getpass.getuser()}
RUN = ("run", "--provider", "runpod", *(f"--set=provider.{key}={value}" for key, value in CONFIG.items()))


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    monkeypatch.setattr(RunpodBackend, "clock", FastClock(5))
    with FakeRunpod(tmp_path / "pods", containers=True) as api:
        monkeypatch.setenv("RUNPOD_API_BASE_URL", api.url)
        yield api
    assert not api.breaches


@pytest.fixture
def stand_ins(lab):
    """Use the stand-in trainer and evaluator with a model that has a Hub name, because a pod cannot read a folder."""
    (lab.folder / "task.toml").write_text("family = 'calc_chain'\neval_items = 16\n")


def test_a_real_torch_job_runs_from_end_to_end(lab, api):
    Path("trainwright.toml").write_text("task = 'task.toml'\n[inner]\ndevice = 'cpu'\n[evaluator]\ndevice = 'cpu'\n")
    Path("task.toml").write_text("family = 'calc_chain'\neval_items = 8\n[limits]\nmax_steps = 1\nmax_batch_size = 8\n")
    episode = lab.json(*RUN, "--set", "provider.idle_minutes=10")
    assert (episode["status"], episode["simulated"], "seccomp" in episode["sandbox"]) == ("completed", False, True)
    assert Path(episode["path"], "adapter/adapter_model.safetensors").is_file()
    assert (len(api.made), api.pods) == (1, {})
    assert 0 < episode["cost_usd"] < lab.json("costs")["total_usd"]
    assert not any(KEY.encode() in path.read_bytes() for path in api.folder.rglob("*") if path.is_file())


def test_a_pod_with_only_python_gets_our_packages_and_a_third_party_family(lab, api, stand_ins):
    source = Path(lab.json("new", "family", "my_boxes")["path"])
    (package,) = source.glob("src/*")
    shutil.move(package, lab.site)
    install(lab.site, "trainwright-my-boxes", package.name)
    Path("task.toml").write_text("family = 'my_boxes'\neval_items = 16\n")
    episode = lab.json("run", "--provider", "runpod", "--set", f"provider.ssh_user={CONFIG['ssh_user']}")
    assert (episode["status"], episode["task"]) == ("completed", "my_boxes:tiny"), episode["error"]
    (libraries,) = api.folder.glob("pod1/root/environments/*/lib/*/site-packages")
    assert (libraries / "pydantic").is_dir() and not list(libraries.glob("*trainwright*"))


def test_experiments_run_on_pods_and_the_chosen_adapter_goes_back_to_be_scored(lab, api, stand_ins):
    lab.allow(max_jobs=2)
    check_episode(lab.json(*RUN, "--set", "provider.idle_minutes=10"))
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate")), api.pods) == (2, 3, {})
    assert_weights_were_sent_as_files(api)


def assert_weights_were_sent_as_files(api):
    (weights,) = api.folder.glob("pod*/root/jobs/*/weights")
    assert (weights / "skill").is_file()
    assert json.loads(weights.with_name("bundle.json").read_text())["adapter"] == {}


def test_a_pod_that_is_lost_during_the_evaluation_does_not_lose_the_training(lab, api, stand_ins):
    lab.hold("evaluate")
    controller = lab.spawn(*RUN, "--set", "provider.idle_minutes=10")
    wait_until(lambda: list(lab.home.glob("providers/runpod/jobs/*/saved_training")), 300)
    api.delete("pod1")
    lab.release("evaluate")
    episode = json.loads(controller.communicate(timeout=400)[0])
    assert (episode["status"], len(lab.arrivals("train")), len(api.made), api.pods) == ("completed", 1, 2, {})
    assert_weights_were_sent_as_files(api)


def test_a_killed_controllers_job_finishes_and_is_adopted(lab, api, stand_ins):
    lab.hold("train")
    first = lab.spawn(*RUN)
    wait_until(lambda: lab.arrivals("train"), 300)
    first.kill()
    lab.release("train")
    wait_until(lambda: lab.arrivals("evaluate"))
    episode = json.loads(lab.spawn(*RUN).communicate(timeout=300)[0])
    assert (episode["status"], len(lab.arrivals("train")), len(api.made), api.pods) == ("completed", 1, 1, {})


@pytest.mark.usefixtures("api")
class TestConformanceAndFailures(LongJobChecks, testing.ProviderSuite):
    plugin = RunpodProvider
    config = CONFIG

    def toy_bundle(self, seconds):
        return asyncio.to_thread(self.bundle, trainer={"type": "toy", "seconds": seconds})

    async def run_job(self, while_running=None, seconds=0, **keys):
        self.config = {**CONFIG, **keys}
        provider = self.provider()
        try:
            handle = await provider.start(await self.toy_bundle(seconds), "key-1")
            if while_running:
                await while_running(provider)
            return await self.finish(provider, handle)
        finally:
            await provider.close()

    @pytest.mark.parametrize("pod_api", ["rest", "graphql"])
    async def test_a_forgotten_pod_lets_its_job_finish_and_then_deletes_itself(self, api, pod_api):
        api.pod_keys_work_on = [pod_api]
        self.config = {**CONFIG, "hold_minutes": 0.1}
        provider = self.provider()
        await provider.start(await self.toy_bundle(10), "key-1")
        await eventually(lambda: list(api.folder.glob("pod1/root/jobs/*/progress.json")), 120)
        await provider.close()
        assert list(api.pods) == ["pod1"]
        await eventually(lambda: not api.pods)
        assert (api.folder / "pod1/root/jobs/key-1/outputs/result.json").exists()

    async def test_a_pod_that_is_never_reached_deletes_itself(self, api):
        self.config = {**CONFIG, "hold_minutes": 0.02}
        backend = self.provider().backend()
        await backend.create("trainwright-lost", Rung(gpu="NVIDIA A40"))
        await backend.close()
        api.boot(api.pods["pod1"])
        await eventually(lambda: not api.pods)

    @pytest.mark.parametrize("pod_api", ["rest", "graphql"])
    async def test_a_pod_that_may_not_delete_itself_stops_itself(self, api, pod_api):
        api.pod_keys_work_on, api.pod_keys_may_delete = [pod_api], False
        self.config = {**CONFIG, "hold_minutes": 0.02}
        backend = self.provider().backend()
        await backend.create("trainwright-lost", Rung(gpu="NVIDIA A40"))
        await backend.close()
        api.boot(api.pods["pod1"])
        await eventually(lambda: api.pods["pod1"]["status"] == "EXITED")
        assert (api.folder / "pod1/container.log").read_text().count("ending this pod failed") >= 4

    async def test_the_hub_token_goes_over_ssh_and_never_to_runpod(self, api, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", "hf_the_users_token")
        assert (await self.run_job(send_hf_token=True)).scores
        assert [path.read_text() for path in api.folder.glob("pod1/root/jobs/*/hf_token")] == ["hf_the_users_token"]
        assert "hf_the_users_token" not in json.dumps(api.made)

    async def test_a_host_with_another_key_gets_nothing_and_is_replaced(self, api):
        def swap_host_key(pod):
            if pod["id"] == "pod1":
                plan = json.loads(base64.b64decode(pod["env"]["TRAINWRIGHT_PLAN"]))
                plan["host_key"] = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()
                pod["env"]["TRAINWRIGHT_PLAN"] = base64.b64encode(json.dumps(plan).encode()).decode()

        api.on_boot = swap_host_key
        assert (await self.run_job()).scores
        assert (len(api.made), list(api.folder.glob("pod1/root/*.pyz"))) == (2, [])

    def test_a_job_whose_pod_is_lost_resumes_from_its_checkpoint(self, api):
        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            await self.wait_for_checkpoint(provider, handle)
            api.delete("pod1")
            await self.check_that_it_resumes(provider, handle)

        self.drive(check(self.provider(), self.interruptible_bundle()))
        assert (len(api.made), api.pods) == (2, {})

    async def test_a_job_whose_container_restarts_is_run_on_another_pod(self, api):
        async def restart(provider):
            await eventually(lambda: list(api.folder.glob("pod1/root/jobs/*/progress.json")), 120)
            await asyncio.to_thread(api.start_container, api.pods["pod1"])

        assert (await self.run_job(restart, seconds=4)).scores
        assert (len(api.made), api.pods) == (2, {})


@pytest.mark.parametrize(
    "trouble, cause",
    [("cuda", "finds no such device"), ("driver", "driver is 550"), ("disk", "disk has only 0.0 GB free")],
)
async def test_the_preflight_says_why_a_host_is_bad(api, folder, trouble, cause):
    api.programs["nvidia-smi"] = "echo 0, GPU-a, NVIDIA A40, 550.54, 8.6"
    api.variables["CUDA_VISIBLE_DEVICES"] = "0" if trouble == "driver" else "-1"
    if trouble == "disk":
        full_disk = "import shutil, types; shutil.disk_usage = lambda path: types.SimpleNamespace(free=0)"
        (folder / "sitecustomize.py").write_text(full_disk)
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{folder}" exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    backend = RunpodProvider(RunpodProvider.Config(**CONFIG | {"python": str(python)}), folder).backend()
    await backend.create("trainwright-bad", Rung(gpu="NVIDIA A40"))
    api.boot(api.pods["pod1"])
    await eventually(lambda: "listening" in (api.folder / "pod1/container.log").read_text())
    machine = await backend.connect(*await backend.list())
    job = (await asyncio.to_thread(bundle)).model_copy(
        update={"trainer": None, "evaluator": {"type": "vllm" if trouble == "driver" else "torch"}}
    )
    with pytest.raises(BadHost, match=cause):
        while not await machine.prepare(job):
            await asyncio.sleep(0.5)
    await machine.close()
    await backend.close()
