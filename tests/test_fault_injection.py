"""Fails each step of an episode in turn. The reward must be the undisturbed one, and nothing is paid twice."""

import errno
import os
import random
import signal
import time
from pathlib import Path

import pytest

import trainwright as tw
from lab import TASK, wait_until
from paid_agent import TURNS, USD_A_TURN, play
from stand_ins import PAUSE_SECONDS
from trainwright.store.queue import LEASE_SECONDS
from trainwright_local import LocalProvider

pytestmark = pytest.mark.slow

UNDISTURBED = 0.691015625
"""The reward without any fault, as the first test confirms."""
STAGES = ("baseline", "prepare", "train", "save", "evaluate")
UNDISTURBED_ARRIVALS = [1, 2, 2, 2, 2]
SHORTER_THAN_A_PAUSE = PAUSE_SECONDS - 0.5


@pytest.fixture(autouse=True)
def task(lab):
    Path("task.toml").write_text(f"max_jobs = 3\n{TASK}[limits]\ntrain_seconds = {SHORTER_THAN_A_PAUSE}\n")


async def check_that_the_reward_is_undisturbed(lab, *, lost_turns=0):
    """Play the episode, and ask for it again after each failure, as a user would."""
    for _ in range(3):
        try:
            episode = await play()
        except OSError as error:
            assert error.errno == errno.ENOSPC
            continue
        if episode.reward is not None:
            break
    assert episode.reward == pytest.approx(UNDISTURBED), episode.error
    assert len(lab.arrivals("turn")) == len(TURNS) + lost_turns
    # A call whose answer was lost may have been billed, so its cost is unknown and not zero.
    assert episode.cost_usd == (None if lost_turns else pytest.approx(USD_A_TURN * len(TURNS)))


def arrivals(lab):
    return [len(lab.arrivals(stage)) for stage in STAGES]


async def test_the_undisturbed_episode_trains_two_jobs(lab):
    await check_that_the_reward_is_undisturbed(lab)
    assert arrivals(lab) == UNDISTURBED_ARRIVALS


@pytest.mark.parametrize("fault", ["native_disk", "kill", "pause", "infra"])
@pytest.mark.parametrize("stage", STAGES)
async def test_a_fault_in_a_jobs_process(lab, stage, fault):
    rng = random.Random(f"{stage} {fault}")
    earlier_arrivals = 0 if stage == "baseline" else rng.randrange(2)  # It hits the experiment or the submitted job.
    # Two kills during the steps are the evidence on which a job is blamed.
    times = 1 if fault == "pause" or (stage, fault) == ("train", "kill") else rng.randint(1, 2)
    lab.fail(stage, *["none"] * earlier_arrivals, *[fault] * times)
    await check_that_the_reward_is_undisturbed(lab)
    lost_trainings = times if stage == "save" and fault != "pause" else 0
    # An experiment that fails twice is reported to the agent as lost, and is not trained a third time.
    experiment_is_lost = stage in ("prepare", "train", "save") and (earlier_arrivals, times) == (0, 2)
    assert len(lab.arrivals("save")) == (1 if experiment_is_lost else 2) + lost_trainings


@pytest.mark.parametrize("method", ["start", "poll", "collect", "cancel"])
@pytest.mark.parametrize("requests", [(0, 2, 4), (1, 3)], ids=["evaluation", "training"])
async def test_a_fault_in_the_provider(lab, monkeypatch, method, requests):
    request_number = random.Random(method).choice(requests)
    original, keys = getattr(LocalProvider, method), []

    async def failing_once(provider, *arguments):
        key = arguments[1] if method == "start" else arguments[0]["key"]
        if key not in keys:
            keys.append(key)
            if len(keys) == request_number + 1:
                raise tw.InfrastructureFault("the connection was reset")
        return await original(provider, *arguments)

    monkeypatch.setattr(LocalProvider, method, failing_once)
    await check_that_the_reward_is_undisturbed(lab)
    assert len(keys) > request_number and len(lab.arrivals("save")) == 2


@pytest.mark.parametrize("write_number", sorted(random.Random(0).sample(range(24), 6)))
async def test_a_full_disk_in_the_controller(lab, monkeypatch, write_number):
    fsync, writes = os.fsync, []

    def failing_once(descriptor):
        writes.append(descriptor)
        if len(writes) == write_number + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_once)
    await check_that_the_reward_is_undisturbed(lab)
    assert len(writes) > write_number and len(lab.arrivals("save")) == 2


@pytest.mark.parametrize("stage", STAGES)
async def test_a_controller_that_is_killed_during_a_job(lab, stage):
    lab.hold(stage)
    controller = lab.spawn_python("-m", "paid_agent")
    wait_until(lambda: lab.arrivals(stage))
    controller.kill()
    lab.release(stage)
    await check_that_the_reward_is_undisturbed(lab)
    assert arrivals(lab) == UNDISTURBED_ARRIVALS


@pytest.mark.parametrize("turn", [0, 3, 4])
async def test_a_controller_that_is_killed_during_a_call_of_the_agent(lab, turn):
    lab.fail("turn", *["none"] * turn, "kill")
    assert lab.spawn_python("-m", "paid_agent").wait() == -signal.SIGKILL
    await check_that_the_reward_is_undisturbed(lab, lost_turns=1)
    assert arrivals(lab) == UNDISTURBED_ARRIVALS


@pytest.mark.parametrize("stage", ["baseline", "train", "evaluate"])
async def test_a_controller_that_is_paused_until_its_leases_have_run_out(lab, stage):
    lab.hold(stage)
    controller = lab.spawn_python("-m", "paid_agent")
    wait_until(lambda: lab.arrivals(stage))
    controller.send_signal(signal.SIGSTOP)
    lab.release(stage)
    time.sleep(LEASE_SECONDS + 1)
    controller.send_signal(signal.SIGCONT)
    assert controller.wait(120) == 0
    await check_that_the_reward_is_undisturbed(lab)
    assert arrivals(lab) == UNDISTURBED_ARRIVALS
