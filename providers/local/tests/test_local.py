"""GPUs are listed by a stand-in nvidia-smi. The jobs are real processes."""

import asyncio
import os
from pathlib import Path

import psutil
import pytest

from lab import TASK, alive, wait_until
from stand_ins import SUBMIT, Script, Trainer
from trainwright import testing
from trainwright_local import LocalProvider
from trainwright_local.devices import gpu_slots


class TestConformance(testing.ProviderSuite):
    plugin = LocalProvider


@pytest.fixture
def two_gpus(folder, monkeypatch):
    (program := folder / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-aaa, 23028'\necho '1, GPU-bbb, 8192'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


async def devices_in_use(lab, expected):
    """Start three jobs from two engines, and see which train together."""
    lab.hold("train")
    async with lab.engine() as first, lab.engine() as second:
        episodes = asyncio.gather(
            *(e.run_episode(e.task(), Script(SUBMIT), n) for n, e in enumerate((first, second, first)))
        )
        while len(lab.arrivals("train")) < expected:
            await asyncio.sleep(0.02)
        await asyncio.sleep(1.5)
        devices = [psutil.Process(pid).environ().get("CUDA_VISIBLE_DEVICES") for pid in lab.arrivals("train")]
        lab.release("train")
        assert [episode.status for episode in await episodes] == ["completed"] * 3
    return sorted(devices)


async def test_each_gpu_runs_one_job(lab, two_gpus):
    assert await devices_in_use(lab, 2) == ["GPU-aaa", "GPU-bbb"]


async def test_a_gpu_with_too_little_memory_is_passed_over(lab, two_gpus):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ngpu_memory_gb = 24\n")
    assert await devices_in_use(lab, 1) == ["GPU-aaa"]


async def test_without_a_gpu_one_job_runs_at_a_time(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert len(await devices_in_use(lab, 1)) == 1


async def test_a_task_that_fits_no_gpu_is_not_the_agents_fault(lab, two_gpus):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ngpu_memory_gb = 80\n")
    episode = await lab.episode(Script(SUBMIT))
    assert (episode.status, "needs a GPU with 80 GB" in episode.error) == ("infra_failed", True)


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


@pytest.fixture
def warm(monkeypatch):
    monkeypatch.setenv("STAND_IN_WARM", "1")


async def runners(lab, count, *overrides):
    """The process that trained each of these jobs, once all have gone."""
    async with lab.engine(*overrides) as engine:
        episodes = [await engine.run_episode(engine.task(), Script(SUBMIT), seed) for seed in range(count)]
    for episode in episodes:
        assert Path(episode.path, "job.log").read_text().count("training\n") == 1
    wait_until(lambda: not any(psutil.pid_exists(pid) and alive(psutil.Process(pid)) for pid in lab.arrivals("train")))
    return lab.arrivals("train")


async def test_a_runner_goes_on_to_the_next_job_unless_its_last_one_failed(lab, warm):
    lab.fail("train", "none", "nan")
    first, second, third, fourth = await runners(lab, 4)
    assert lab.arrivals("baseline") == [first] and first == second != third == fourth


async def test_a_runner_is_kept_only_for_plugins_that_allow_it(lab):
    assert len(set(await runners(lab, 2))) == 2


async def test_keeping_it_can_be_switched_off(lab, warm):
    assert len(set(await runners(lab, 2, "provider.warm=false"))) == 2


async def test_a_runner_that_died_while_idle_costs_no_attempt(lab, warm):
    async with lab.engine() as engine:
        await engine.baselines(engine.task())
        (idle := psutil.Process(*lab.arrivals("baseline"))).kill()
        wait_until(lambda: not alive(idle))
        episode = await engine.run_episode(engine.task(), Script(SUBMIT), 0)
        assert (episode.status, [entry["kind"] for entry in engine.home.ledger.entries()].count("job")) == (
            "completed",
            1,
        )
