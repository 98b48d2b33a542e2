"""Fails each step of an episode in turn. The reward must be the undisturbed one, and nothing is paid twice."""

import errno
import os
import random
from collections import Counter
from pathlib import Path

import pytest

import trainwright as tw
from lab import TASK
from stand_ins import PAUSE_SECONDS, SUBMIT, edit
from trainwright_local import LocalProvider

pytestmark = pytest.mark.slow

TURNS = [
    edit("steps = 8", "steps = 4"),
    ("run_experiment", {}),
    ("get_results", {}),
    edit("steps = 4", "steps = 6"),
    SUBMIT,
]
REWARD = "reward.weights={validation=0.35, job_quality=0.6}"
"""`train_speed` is left out, since no two runs take exactly the same time."""
UNDISTURBED = 0.691015625
"""The reward without any fault, as the first test confirms."""
STAGES = ("baseline", "prepare", "train", "save", "evaluate")


class PaidAgent:
    """Runs one experiment and submits another job. It counts the turns that it was paid for."""

    profile = tw.Profile(name="paid", model="large", workspace="starter")

    def __init__(self):
        self.paid = Counter()

    async def act(self, messages, tools):
        number = sum(message["role"] == "assistant" for message in messages)
        tw.check_budget()
        self.paid[number] += 1
        tw.charge(10, 1, 0.01)
        return tw.Turn(calls=(tw.ToolCall(*TURNS[number]),))


async def play_until_rewarded(lab, agent):
    """Run the episode, and ask for it again after each failure, as a user would. Returns the record."""
    Path("task.toml").write_text(f"max_jobs = 3\n{TASK}[limits]\ntrain_seconds = {PAUSE_SECONDS - 0.5}\n")
    for _ in range(3):
        try:
            async with lab.engine(REWARD) as engine:
                episode = await engine.run_episode(engine.task(), agent, 0, key="the episode")
        except OSError as error:
            assert error.errno == errno.ENOSPC
            continue
        if episode.reward is not None:
            return episode
    pytest.fail("the episode got no reward, although the fault had passed")


def assert_undisturbed(lab, episode, agent, *, lost_turns=0):
    assert episode.reward == pytest.approx(UNDISTURBED), episode.error
    assert agent.paid.total() <= len(TURNS) + lost_turns
    assert episode.cost_usd is None or episode.cost_usd == pytest.approx(0.01 * agent.paid.total())


async def test_the_undisturbed_episode_trains_two_jobs(lab):
    agent = PaidAgent()
    assert_undisturbed(lab, await play_until_rewarded(lab, agent), agent)
    assert [len(lab.arrivals(stage)) for stage in STAGES] == [1, 2, 2, 2, 2]


@pytest.mark.parametrize("fault", ["native_disk", "kill", "pause", "infra"])
@pytest.mark.parametrize("stage", STAGES)
async def test_a_fault_in_a_jobs_process(lab, stage, fault):
    rng = random.Random(f"{stage} {fault}")
    earlier_arrivals = 0 if stage == "baseline" else rng.randrange(2)  # It hits the experiment or the submitted job.
    # Two kills during the steps are the evidence on which a job is blamed.
    times = 1 if fault == "pause" or (stage, fault) == ("train", "kill") else rng.randint(1, 2)
    lab.fail(stage, *["none"] * earlier_arrivals, *[fault] * times)
    agent = PaidAgent()
    assert_undisturbed(lab, await play_until_rewarded(lab, agent), agent)
    lost_trainings = times if stage == "save" and fault != "pause" else 0
    # An experiment that fails twice is reported to the agent as lost, and may then never be trained.
    assert len(lab.arrivals("save")) <= 2 + lost_trainings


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
    agent = PaidAgent()
    assert_undisturbed(lab, await play_until_rewarded(lab, agent), agent)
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
    agent = PaidAgent()
    assert_undisturbed(lab, await play_until_rewarded(lab, agent), agent)
    assert len(writes) > write_number and len(lab.arrivals("save")) == 2
