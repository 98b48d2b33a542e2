"""The real SDK and cookbook, against SkyRL's Tinker-compatible server on loopback. The agent is a tiny real model."""

import asyncio
import contextlib
import getpass
import re
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tomlkit
import torch
import transformers

import trainwright as tw
from controlled_provider import ControlledJobs
from experimenting import check_step
from fake_runpod import KEY, FakeRunpod, FastClock
from installing import ROOT
from lab import wait_until
from skyrl_server import SkyRLServer, install
from toy_agent import make_experimenter, on_tinker
from trainwright import testing
from trainwright.store.home import Home
from trainwright_runpod.backend import RunpodBackend
from trainwright_tinker import TinkerTrainer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MOCK_PROVIDER = ("--set", "provider={type='mock', speed=100000}")


@pytest.fixture(scope="module")
def skyrl_python(tmp_path_factory):
    return install(tmp_path_factory.mktemp("skyrl"))


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, skyrl_python, toy_agent):
    with contextlib.closing(SkyRLServer(skyrl_python, tmp_path_factory.mktemp("server"), toy_agent)) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def tinker(shared_server, monkeypatch):
    shared_server.use(monkeypatch)
    return shared_server


def check_updates(tinker, lab, run, loss="importance_sampling"):
    """Check that each advantage was the reward minus its group's mean, and that each update changed the weights.

    Return the weights of every checkpoint, starting with step 0.
    """
    updates = tinker.requests("forward_backward")[-len(run["steps"]) :]
    weights = [tinker.weights(Path(run["path"], f"checkpoints/step-{n:04d}")) for n in range(len(updates) + 1)]
    weight_changes = []
    with contextlib.closing(Home(lab.home)) as home:
        for step, update in zip(run["steps"], updates, strict=True):
            trained = [group for group in step["groups"] if group["trained"]]
            groups = [[home.episodes.get(id).reward for id in group["episode_ids"]] for group in trained]
            expected = [reward - statistics.fmean(group) for group in groups for reward in group]
            sent = [datum["loss_fn_inputs"]["advantages"]["data"][-1] for datum in update["data"]]
            assert update["loss_fn"] == loss and sorted(sent) == pytest.approx(sorted(expected), abs=1e-6)
            if max(sent) > 1e-6:
                weight_changes.append(np.abs(weights[step["step"]] - weights[step["step"] - 1]).max())
    assert weight_changes and min(weight_changes) > 1e-4  # This is a tenth of the learning rate.
    return weights


def test_a_synchronous_run_can_be_warm_started_evaluated_and_exported(tinker, lab, toy_agent, caplog):
    on_tinker(lab, toy_agent, max_steps_off_policy=0, group_size=6)
    lab.json("baselines", *MOCK_PROVIDER)
    first = lab.json("train", *MOCK_PROVIDER)
    trained = check_updates(tinker, lab, first)[-1]
    assert all(step["metrics"]["kl_sample_train"] < 1e-4 for step in first["steps"])
    assert "called from async context" not in caplog.text

    changed = (*MOCK_PROVIDER, "--set", "reward.weights.job_quality=1", "--set", "outer.loss=ppo")
    assert f"--warm-start {first['id']}" in lab.json("train", "--resume", "--steps", 3, *changed, code=2)["error"]
    second = lab.json("train", "--warm-start", first["id"], "--steps", 1, *changed)
    assert np.array_equal(check_updates(tinker, lab, second, "ppo")[0], trained)
    assert [(step["arc_step"], step["run"]) for step in second["arc"]] == [
        (1, first["id"]),
        (2, first["id"]),
        (3, second["id"]),
    ]

    scored = lab.json("evaluate", f"{first['id']}:2", "--episodes", 4)
    low, high = scored["reward"]["interval"]
    assert low < scored["reward"]["mean"] < high and (scored["split"], scored["simulated"]) == ("test", True)

    lab.json("export", "agent", first["id"], "exported")
    assert first["id"] in Path("exported/README.md").read_text()
    base, tokens = transformers.AutoModelForCausalLM.from_pretrained(toy_agent), torch.tensor([[5, 6, 7]])
    untrained = base(tokens).logits
    assert (peft.PeftModel.from_pretrained(base, "exported")(tokens).logits - untrained).abs().max() > 1e-3


@pytest.mark.skipif(not shutil.which("sshd"), reason="OpenSSH's sshd is not on the PATH")
def test_the_runbook_from_doctor_to_export(tinker, lab, toy_agent, tmp_path, monkeypatch):
    """The commands are those of docs/guides/tinker.md, in its order. Jobs run on pods behind a fake Runpod API."""
    on_tinker(lab, toy_agent, max_steps_off_policy=0, tasks=["task.toml"], held_out=["triage"], steps=1, group_size=2)
    Path("task.toml").write_text("family = 'calc_chain'\neval_items = 16\n")
    pods = {"type": "runpod", "max_pods": 2, "python": sys.executable, "ssh_user": getpass.getuser()}
    with Path("trainwright.toml").open("a") as config:
        config.write(tomlkit.dumps({"provider": pods, "budget": {"total_usd": 50}}))
    monkeypatch.setattr(RunpodBackend, "clock", FastClock(10))
    page = (ROOT / "docs/guides/tinker.md").read_text().partition("\n## Slow episodes")[0]
    names = {"calc_chain:standard": "task.toml", "triage:standard": "triage --episodes 2"}
    results = {}
    with FakeRunpod(tmp_path / "pods", containers=True) as api:
        monkeypatch.setenv("RUNPOD_API_KEY", KEY)
        monkeypatch.setenv("RUNPOD_API_BASE_URL", api.url)
        for command in re.findall(r"^ +trainwright ([^#\n]*)", page, re.MULTILINE):
            arguments = " ".join(names.get(word, word) for word in command.split()).split()
            results[command.strip()] = lab.json(*arguments)
    assert (api.pods, api.breaches, results["pods"]) == ({}, [], [])
    assert not results["train --dry-run"]["tasks"][0]["measured"], "smoke jobs must not set the time of a job"
    assert [step["episodes"] for step in results["train"]["steps"]] == [2] and not results["train"]["simulated"]
    assert results["tinker-checkpoints latest --keep 1"][0]["steps"] == [1]
    assert lab.json("tinker-checkpoints", "latest")[0]["steps"] == [1]
    assert Path("my-agent/adapter_model.safetensors").is_file()


async def test_a_straggler_delays_no_batch_and_no_group_exceeds_the_staleness_limit(tinker, lab, toy_agent):
    on_tinker(lab, toy_agent, steps=4, group_size=6)
    jobs = ControlledJobs()
    jobs.holds = lambda number, _: number == 0
    async with lab.engine(f"provider.type={jobs.provider_name}", registry=tw.Registry([jobs])) as engine:
        await engine.baselines(engine.task())
        run = await asyncio.wait_for(engine.train(), 600)
    groups = [group for step in run["steps"] for group in step["groups"]]
    assert [group["staleness"] for group in groups if group["cut"]] == [2]
    assert max(group["staleness"] for group in groups) == 2
    assert jobs.cancelled == [next(iter(jobs.started))]
    check_updates(tinker, lab, run)


def test_resuming_after_a_kill_repeats_no_job_and_no_sampling(tinker, lab, toy_agent):
    on_tinker(lab, toy_agent, max_steps_off_policy=0, group_size=6, steps=1)
    config = lab.folder / "trainwright.toml"
    config.write_text(config.read_text() + "[reward.weights]\nlearning_rate = 100\n")
    lab.json("baselines")
    lab.json("train")
    jobs_before = len(lab.arrivals("train"))
    samples_before = len(tinker.requests("sample"))

    lab.hold("train")
    process = lab.spawn("train", "--resume", "--steps", "2")
    with contextlib.closing(Home(lab.home)) as home:

        def second_step_is_being_trained():
            valid_episodes = sum(episode.passed for episode in home.episodes.matching())
            return valid_episodes == 12 and len(lab.arrivals("train")) > jobs_before

        wait_until(second_step_is_being_trained, 300)
        process.kill()
        process.wait()
        lab.release("train")
        run = lab.json("train", "--resume", "--steps", 2, "--set", "budget.total_usd=5")
        jobs = {episode.job_hash for episode in home.episodes.matching()[-6:]}
        assert len(home.episodes.matching()) == 12
    assert len(lab.arrivals("train")) == jobs_before + len(jobs)
    assert len(tinker.requests("sample")) == samples_before + 6
    check_updates(tinker, lab, run)


def test_the_agent_is_trained_on_its_experiments(lab, skyrl_python, tmp_path, monkeypatch):
    agent = make_experimenter(tmp_path / "agent")
    on_tinker(lab, agent, max_steps_off_policy=0, group_size=8, steps=1)
    lab.allow(max_jobs=2)
    with contextlib.closing(SkyRLServer(skyrl_python, tmp_path, agent)) as tinker:
        lab.json("baselines", *MOCK_PROVIDER)
        tinker.wait_until_ready()
        tinker.use(monkeypatch)
        run = lab.json("train", *MOCK_PROVIDER)
        check_updates(tinker, lab, run)
    check_step(lab.home, *run["steps"])


class TestConformance(testing.OuterTrainerSuite):
    plugin = TinkerTrainer

    @pytest.fixture(autouse=True)
    def configure(self, tinker, toy_agent):
        agent = {"model": toy_agent, "renderer": "qwen3_5_disable_thinking", "brief": True, "max_tokens": 8}
        self.config = {
            **agent,
            "groups": 1,
            "group_size": 2,
            "usd_per_million": {"prefill": 0, "sample": 0, "train": 0},
        }
