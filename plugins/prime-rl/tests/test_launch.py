"""Plays whole episodes through the local provider and the real job runner, with a stand-in for `rl`."""

import json
import os
import signal
import tomllib
from pathlib import Path

import psutil
import pytest

from lab import TASK, wait_until
from stand_ins import SUBMIT, Script, edit
from trainwright import testing
from trainwright_prime_rl import PrimeRlTrainer

pytestmark = pytest.mark.slow

THREE_STEPS = edit("steps = 8", "steps = 3")
OUT_OF_MEMORY = "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
DISK_FULL = "OSError: [Errno 28] No space left on device"


@pytest.fixture
def run(lab, prime_rl):
    """Return a function that plays an episode in which the agent makes `edits` and prime-rl trains for 3 steps."""

    async def run(*edits, settings=()):
        return await lab.episode(Script(THREE_STEPS, *edits, SUBMIT), "inner.type=prime-rl", *settings)

    return run


def add_to_job_toml(text):
    return edit("[rubric]", f"{text}\n[rubric]")


async def test_a_lora_job_records_each_step_and_keeps_its_adapter_and_logs(lab, prime_rl, run, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "sk-not-for-prime-rl")
    episode = await run(add_to_job_toml("[prime_rl.trainer.model.lora]\nrank = 4"))
    assert episode.status == "completed", episode.error
    folder = Path(episode.path)
    assert (folder / "adapter/skill").read_text() == "70"
    adapter = json.loads((folder / "adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["base_model_name_or_path"]) == (4, episode.settings.base_model)
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    curve = [(step["step"], step["reward"], step["rubric"]["correct"]) for step in steps]
    assert curve == [(1, 0.5, 0.5), (2, 0.5, 0.5), (3, 0.5, 0.5)]
    assert (episode.result.trained.tokens, episode.result.trained.tool_errors) == (3 * 900, 3 * 32)
    assert tomllib.loads((folder / "logs/rl.toml").read_text())["max_steps"] == 3
    assert "Starting training loop" in (folder / "logs/trainer.log").read_text()
    (launch,) = prime_rl.recorded("rl")
    assert launch["environment"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert "sk-not-for-prime-rl" not in json.dumps(launch)
    assert not prime_rl.running_pids()
    assert not [path for path in (lab.home / "providers/local").iterdir() if path.is_dir()]


async def test_a_job_without_lora_keeps_the_whole_model(run):
    episode = await run(add_to_job_toml('[prime_rl.trainer.model]\nlora = "None"'))
    assert episode.status == "completed", episode.error
    assert Path(episode.path, "adapter/skill").read_text() == "80"


async def test_hidden_items_that_were_trained_on_count_as_overlap(lab, run):
    (lab.folder / "task.toml").write_text(TASK.replace("64", "4"))
    first_episode = await run()
    transcripts = Path(first_episode.path, "hidden_eval.jsonl").read_text().splitlines()
    hidden_item = json.loads(transcripts[0])["item"]
    leaking_code = f"return {hidden_item} if rng.random() < 0.6 else make_item("
    episode = await run(edit("return make_item(", leaking_code, "environment.py"))
    assert episode.result.trained.overlap == 0.25


@pytest.mark.parametrize(
    "script, status, launches, cause",
    [
        ({"at": 2, "do": "fail", "component": "Trainer", "text": OUT_OF_MEMORY}, "job_failed", 1, "the GPU's memory"),
        ({"at": 2, "do": "diverge"}, "job_failed", 1, "the gradient of step 2 is not finite"),
        ({"at": 3, "do": "diverge"}, "job_failed", 1, "the gradient of step 3 is not finite"),
        (
            {"at": 2, "do": "fail", "component": "Trainer", "status": -9},
            "job_failed",
            2,
            "trainer ended with status -9",
        ),
        ({"at": 2, "do": "kill_self"}, "job_failed", 2, "ended with status 137"),
        ({"at": 2, "do": "exit", "status": 0}, "job_failed", 2, "after 1 of 3 steps"),
        ({"at": 2, "do": "refuse_requests"}, "job_failed", 2, "rollouts in a row failed"),
        ({"at": 1, "do": "refuse_requests"}, "infra_failed", 2, "endpoint answered 502"),
        ({"at": 2, "do": "fail", "component": "Trainer", "text": DISK_FULL}, "infra_failed", 2, "the disk failed"),
        (
            {"at": 0, "do": "fail", "component": "Inference", "text": "ImportError: libcuda"},
            "infra_failed",
            2,
            "libcuda",
        ),
        ({"at": 0, "do": "fail", "component": "Trainer", "text": OUT_OF_MEMORY}, "infra_failed", 2, "did not start"),
        ({"at": 1, "do": "omit_from_checkpoint", "name": "STABLE"}, "infra_failed", 2, "no complete checkpoint"),
        ({"at": 1, "do": "omit_from_checkpoint", "name": "lora_adapters"}, "infra_failed", 2, "no complete checkpoint"),
    ],
    ids=lambda value: f"{value['at']}-{value['do']}" if isinstance(value, dict) else "",
)
@pytest.mark.slow
async def test_each_failure_is_classified_and_leaves_no_process(prime_rl, run, script, status, launches, cause):
    prime_rl.set_script(script, script)
    episode = await run()
    assert (episode.status, len(prime_rl.recorded("rl")), episode.post) == (status, launches, None), episode.error
    assert (episode.reward is None) == (status == "infra_failed")
    assert cause in episode.error
    assert "\n" not in episode.error
    assert not prime_rl.running_pids()


async def test_a_job_that_crashes_once_is_retried_and_completes(prime_rl, run):
    prime_rl.set_script({"at": 2, "do": "fail", "component": "Inference", "status": -11})
    episode = await run()
    assert episode.status == "completed"
    assert len(Path(episode.path, "metrics.jsonl").read_text().splitlines()) == 3


async def test_a_rubric_that_raises_fails_the_job_although_prime_rl_would_continue(prime_rl, run):
    # This rubric passes validation, whose rollouts never divide by zero. Its message imitates an infrastructure fault.
    source = f"def late(task, rollout):\n    assert '1/0' not in str(rollout.calls), {DISK_FULL!r}\n    return 0\n"
    episode = await run(
        edit("RUBRIC = [correct, progress]", f"{source}RUBRIC = [correct, progress, late]", "environment.py")
    )
    assert (episode.status, len(prime_rl.recorded("rl"))) == ("job_failed", 1)
    assert episode.error.startswith("environment.py:")
    assert not prime_rl.running_pids()


async def test_the_time_limit_kills_processes_that_ignore_sigterm(lab, prime_rl, run):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 2\n")
    prime_rl.set_script({"at": 1, "do": "hang", "ignore_sigterm": True})
    episode = await run()
    assert (episode.status, episode.error) == ("job_failed", "training ran past its limit of 2 s")
    assert Path(episode.path, "logs/orchestrator.log").exists()
    assert not prime_rl.running_pids()


async def test_a_hang_at_start_up_does_not_count_against_the_training_time_limit(lab, prime_rl, run):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 1.5\n")
    hang_at_start = {"at": 0, "do": "hang"}
    prime_rl.set_script(hang_at_start, hang_at_start)
    episode = await run(settings=["inner.start_seconds=3"])
    assert (episode.status, episode.reward) == ("infra_failed", None)
    assert "orchestrator and trainer did not start within 3 s" in episode.error
    assert not prime_rl.running_pids()


def test_ctrl_c_kills_every_prime_rl_process(lab, prime_rl):
    prime_rl.set_script({"at": 2, "do": "hang", "ignore_sigterm": True})
    process = lab.spawn("run", "--set", "inner.type=prime-rl")
    wait_until(lambda: prime_rl.recorded("hanging"))
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=60)
    assert (process.returncode, prime_rl.running_pids()) == (130, [])


def test_a_killed_runner_leaves_no_process_by_the_time_the_gpus_are_reused(lab, prime_rl):
    prime_rl.set_script({"at": 2, "do": "hang", "ignore_sigterm": True})
    process = lab.spawn("run", "--set", "inner.type=prime-rl")
    wait_until(lambda: prime_rl.recorded("hanging"))
    first_launch_pids = prime_rl.recorded("pids")
    (runner,) = psutil.Process(process.pid).children()
    runner.kill()
    wait_until(lambda: len(prime_rl.recorded("rl")) == 2)
    assert not set(first_launch_pids) & set(prime_rl.running_pids())
    assert json.loads(process.communicate(timeout=120)[0])["status"] == "completed"


async def test_the_native_dialect_is_refused_for_a_model_other_than_qwen3(lab, prime_rl, run):
    (lab.folder / "task.toml").write_text(TASK.replace("compact", "native") + "[limits]\ncontext_tokens = 2048\n")
    episode = await run()
    assert episode.status == "infra_failed"
    assert "only on Qwen3" in episode.error
    assert episode.result is None, "the job reached a provider"
    assert prime_rl.recorded("rl") == []


@pytest.mark.usefixtures("lab", "prime_rl")
class TestConformance(testing.InnerTrainerSuite):
    plugin = PrimeRlTrainer
    evaluator = {"type": "stand_in"}

    @pytest.fixture(autouse=True)
    def weak_model(self, lab):
        self.model = self.model.model_copy(update={"name": str(lab.folder / "weak")})
