"""Pods whose real start command runs here, with OpenSSH's sshd, behind the loopback API."""

import asyncio
import base64
import getpass
import json
import shutil
import sys
from pathlib import Path

import asyncssh
import pytest

import trainwright as tw
from clouds import bundle, eventually
from experimenting import check_episode
from fake_runpod import KEY
from fake_runpod import FakeRunpod as Runpod
from fake_runpod import FastClock as HurriedClock
from lab import install, wait_until
from trainwright import testing
from trainwright_runpod import RunpodProvider
from trainwright_runpod.backend import RunpodBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("sshd"), reason="OpenSSH's sshd is not on the PATH"),
]

READY = {"python": sys.executable, "ssh_user": getpass.getuser()}
RUN = ("run", "--provider", "runpod", *(f"--set=provider.{key}={value}" for key, value in READY.items()))


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    monkeypatch.setattr(RunpodBackend, "clock", HurriedClock(5))
    with Runpod(tmp_path / "pods", containers=True) as api:
        monkeypatch.setenv("RUNPOD_API_BASE_URL", api.url)
        yield api
    assert not api.breaches


@pytest.fixture
def stand_ins(lab):
    """The stand-in trainer and evaluator, on a model's name rather than its folder."""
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


def test_a_pod_with_only_python_gets_our_packages_and_a_strangers_family(lab, api, stand_ins):
    source = Path(lab.json("new", "family", "my_boxes")["path"])
    (package,) = source.glob("src/*")
    shutil.move(package, lab.site)
    install(lab.site, "trainwright-my-boxes", package.name)
    Path("task.toml").write_text("family = 'my_boxes'\neval_items = 16\n")
    episode = lab.json("run", "--provider", "runpod", "--set", f"provider.ssh_user={READY['ssh_user']}")
    assert (episode["status"], episode["task"]) == ("completed", "my_boxes:tiny"), episode["error"]
    (libraries,) = api.folder.glob("pod1/root/environments/*/lib/*/site-packages")
    assert (libraries / "pydantic").is_dir() and not list(libraries.glob("*trainwright*"))


def test_experiments_run_on_pods_and_the_chosen_adapter_goes_back_to_be_scored(lab, api, stand_ins):
    lab.allow(max_jobs=2)
    check_episode(lab.json(*RUN, "--set", "provider.idle_minutes=10"))
    assert (len(lab.arrivals("train")), len(lab.arrivals("evaluate")), api.pods) == (2, 3, {})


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
class TestWithToys(testing.ProviderSuite):
    plugin = RunpodProvider
    config = READY

    def job(self, seconds):
        return asyncio.to_thread(self.bundle, trainer={"type": "toy", "seconds": seconds})

    async def outcome(self, meanwhile=None, seconds=0, **keys):
        self.config = {**READY, **keys}
        provider = self.provider()
        try:
            handle = await provider.start(await self.job(seconds), "key-1")
            if meanwhile:
                await meanwhile(provider)
            return await self.finish(provider, handle)
        finally:
            await provider.close()

    @pytest.mark.parametrize("way", ["rest", "graphql"])
    async def test_a_forgotten_pod_lets_its_job_finish_and_then_deletes_itself(self, api, way):
        api.pod_keys_work_on, self.config = [way], {**READY, "hold_minutes": 0.1}
        provider = self.provider()
        await provider.start(await self.job(10), "key-1")
        await eventually(lambda: list(api.folder.glob("pod1/root/jobs/*/progress.json")), 120)
        await provider.close()
        assert list(api.pods) == ["pod1"]
        await eventually(lambda: not api.pods)
        assert (api.folder / "pod1/root/jobs/key-1/outputs/result.json").exists()

    async def test_a_pod_that_is_never_reached_deletes_itself(self, api):
        self.config = {**READY, "hold_minutes": 0.02}
        backend = self.provider().backend()
        await backend.create("trainwright-lost", tw.fleet.Rung(gpu="NVIDIA A40"))
        await backend.close()
        api.boot(api.pods["pod1"])
        await eventually(lambda: not api.pods)

    async def test_a_host_with_another_key_gets_nothing_and_is_replaced(self, api):
        def swap(pod):
            if pod["id"] == "pod1":
                plan = json.loads(base64.b64decode(pod["env"]["TRAINWRIGHT_PLAN"]))
                plan["host_key"] = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()
                pod["env"]["TRAINWRIGHT_PLAN"] = base64.b64encode(json.dumps(plan).encode()).decode()

        api.on_boot = swap
        assert (await self.outcome()).scores
        assert (len(api.made), list(api.folder.glob("pod1/root/*.pyz"))) == (2, [])

    async def test_a_job_whose_container_restarts_is_run_on_another_pod(self, api):
        async def restart(provider):
            await eventually(lambda: list(api.folder.glob("pod1/root/jobs/*/progress.json")), 120)
            await asyncio.to_thread(api.start_container, api.pods["pod1"])

        assert (await self.outcome(restart, seconds=4)).scores
        assert (len(api.made), api.pods) == (2, {})


@pytest.mark.parametrize(
    "trouble, cause",
    [("cuda", "finds no such device"), ("driver", "driver is 550"), ("disk", "disk has only 0.0 GB free")],
)
async def test_the_preflight_says_why_a_host_is_bad(api, folder, trouble, cause):
    api.programs["nvidia-smi"] = "echo 0, GPU-a, NVIDIA A40, 550.54, 8.6"
    api.variables["CUDA_VISIBLE_DEVICES"] = "0" if trouble == "driver" else "-1"
    full = "import shutil, types; shutil.disk_usage = lambda path: types.SimpleNamespace(free=0)"
    (folder / "sitecustomize.py").write_text(full * (trouble == "disk"))
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{folder}" exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    backend = RunpodProvider(RunpodProvider.Config(**READY | {"python": str(python)}), folder).backend()
    await backend.create("trainwright-bad", tw.fleet.Rung(gpu="NVIDIA A40"))
    api.boot(api.pods["pod1"])
    await eventually(lambda: "listening" in (api.folder / "pod1/container.log").read_text())
    machine = await backend.connect(*await backend.list())
    job = (await asyncio.to_thread(bundle)).model_copy(
        update={"trainer": None, "evaluator": {"type": "vllm" if trouble == "driver" else "torch"}}
    )
    with pytest.raises(tw.fleet.BadHost, match=cause):
        while not await machine.prepare(job):
            await asyncio.sleep(0.5)
    await machine.close()
    await backend.close()
