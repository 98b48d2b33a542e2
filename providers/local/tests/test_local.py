"""These tests use a fake NVML to list GPUs. The jobs run in real processes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pynvml
import pytest

from lab import TASK, alive, wait_until
from stand_ins import SUBMIT, Script, Trainer
from trainwright import testing
from trainwright_local import LocalProvider
from trainwright_local.devices import gpu_slots
from trainwright_local.locks import is_locked, try_lock


class TestConformance(testing.ProviderSuite):
    plugin = LocalProvider


@pytest.fixture
def two_gpus(monkeypatch):
    """Make NVML report two GPUs. The dict maps each UUID to its memory in MiB, or to None if that is not reported."""
    gpus = {"GPU-aaa": 23028, "GPU-bbb": 8192}

    def memory_info(uuid):
        if gpus[uuid] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.c_nvmlMemory_t(total=gpus[uuid] * 2**20)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(gpus))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: list(gpus)[index])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory_info)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpus


async def devices_in_use(lab, expected):
    """Start three jobs from two engines, and return CUDA_VISIBLE_DEVICES of each job that trains at the same time."""
    lab.hold("train")
    async with lab.engine() as first, lab.engine() as second:
        engines = (first, second, first)
        episodes = asyncio.gather(
            *(engine.run_episode(engine.task(), Script(SUBMIT), seed) for seed, engine in enumerate(engines))
        )
        while len(lab.arrivals("train")) < expected:
            await asyncio.sleep(0.02)
        await asyncio.sleep(1.5)  # This gives a job that should be waiting the time to start by mistake.
        devices = [psutil.Process(pid).environ().get("CUDA_VISIBLE_DEVICES") for pid in lab.arrivals("train")]
        lab.release("train")
        assert [episode.status for episode in await episodes] == ["completed"] * 3
    return sorted(devices)


async def test_each_gpu_runs_one_job(lab, two_gpus):
    assert await devices_in_use(lab, 2) == ["GPU-aaa", "GPU-bbb"]


async def test_a_gpu_with_too_little_memory_is_skipped(lab, two_gpus):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ngpu_memory_gb = 24\n")
    assert await devices_in_use(lab, 1) == ["GPU-aaa"]


async def test_without_a_gpu_one_job_runs_at_a_time(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert len(await devices_in_use(lab, 1)) == 1


async def test_a_task_that_fits_no_gpu_is_not_the_agents_fault(lab, two_gpus):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ngpu_memory_gb = 80\n")
    episode = await lab.episode(Script(SUBMIT))
    assert episode.status == "infra_failed"
    assert "needs a GPU with 80 GB" in episode.error


async def test_a_trainer_that_takes_two_gpus_gets_both_and_runs_alone(lab, two_gpus, monkeypatch):
    monkeypatch.setattr(Trainer, "gpus", 2)
    assert await devices_in_use(lab, 1) == ["GPU-aaa,GPU-bbb"]


async def test_too_few_gpus_are_found_before_the_agent_is_called(lab, two_gpus, monkeypatch):
    monkeypatch.setattr(Trainer, "gpus", 3)
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, episode.turns) == ("infra_failed", 0)
    assert "needs 3 GPUs, and this machine has 2" in episode.error


@pytest.mark.parametrize("visible, names", [("1", ["GPU-bbb"]), ("GPU-a", ["GPU-aaa"]), ("", []), ("-1", [])])
def test_cuda_visible_devices_is_respected(two_gpus, monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [slot.gpu for slot in gpu_slots()] == names


def test_a_gpu_that_does_not_report_its_memory_accepts_any_job(two_gpus):
    two_gpus["GPU-bbb"] = None
    assert [slot.fits(80) for slot in gpu_slots()] == [False, True]


@pytest.mark.parametrize("function", ["nvmlInit", "nvmlDeviceGetHandleByIndex"])
def test_a_broken_driver_means_no_gpus(two_gpus, monkeypatch, function):
    def fail(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, function, fail)
    assert gpu_slots() == []


def test_locks_outlive_a_killed_controller_and_die_with_a_killed_runner(lab):
    lab.hold("train")
    controller = lab.spawn("run")
    runner = psutil.Process(*wait_until(lambda: lab.arrivals("train")))
    folder = lab.home / "providers/local"
    locks = [*folder.glob("*/lock"), *folder.glob("cpu*.lock"), *folder.glob("GPU-*.lock")]

    def held_locks():
        return [path for path in locks if is_locked(path, folder / "probe.lock")]

    controller.kill()
    controller.wait()
    assert len(held_locks()) == 2, "the runner must hold the job's lock and one slot's lock"
    runner.kill()
    wait_until(lambda: not held_locks(), seconds=30)


def test_concurrent_checks_do_not_mistake_each_other_for_a_running_job(folder):
    try_lock(folder / "lock").close()
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda _: is_locked(folder / "lock", folder / "probe.lock"), range(2000)))


@pytest.fixture
def warm(monkeypatch):
    monkeypatch.setenv("STAND_IN_WARM", "1")


async def runner_pids(lab, count, *overrides):
    """Run `count` jobs, wait for their runners to exit, and return the pid that trained each job."""
    async with lab.engine(*overrides) as engine:
        episodes = [await engine.run_episode(engine.task(), Script(SUBMIT), seed) for seed in range(count)]
    for episode in episodes:
        assert Path(episode.path, "job.log").read_text().count("training\n") == 1
    wait_until(lambda: not any(psutil.pid_exists(pid) and alive(psutil.Process(pid)) for pid in lab.arrivals("train")))
    return lab.arrivals("train")


async def test_a_runner_is_reused_unless_its_last_job_failed(lab, warm):
    lab.fail("train", "none", "nan")
    first, second, third, fourth = await runner_pids(lab, 4)
    assert lab.arrivals("baseline") == [first]
    assert first == second != third == fourth


async def test_a_runner_is_reused_only_for_plugins_that_allow_it(lab):
    assert len(set(await runner_pids(lab, 2))) == 2


async def test_reusing_runners_can_be_switched_off(lab, warm):
    assert len(set(await runner_pids(lab, 2, "provider.warm=false"))) == 2


async def test_a_runner_that_died_while_idle_costs_no_attempt(lab, warm):
    async with lab.engine() as engine:
        await engine.baselines(engine.task())
        idle = psutil.Process(*lab.arrivals("baseline"))
        idle.kill()
        wait_until(lambda: not alive(idle))
        episode = await engine.run_episode(engine.task(), Script(SUBMIT), 0)
        ledger_kinds = [entry["kind"] for entry in engine.home.ledger.entries()]
        assert episode.status == "completed"
        assert ledger_kinds.count("job") == 1
