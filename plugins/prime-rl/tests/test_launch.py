"""Whole episodes through the local provider and the real runner, with a stand-in `rl`."""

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

SHORT = edit("steps = 8", "steps = 3")
OUT_OF_MEMORY = "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
DISK_FULL = "OSError: [Errno 28] No space left on device"


@pytest.fixture
def run(lab, stack):
    async def run(*edits, settings=()):
        return await lab.episode(Script(SHORT, *edits, SUBMIT), "inner.type=prime-rl", *settings)

    return run


def table(text):
    return edit("[rubric]", f"{text}\n[rubric]")


async def test_a_lora_job_is_followed_step_by_step_and_scored_with_its_adapter(lab, stack, run, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "sk-not-for-the-stack")
    episode = await run(table("[prime_rl.trainer.model.lora]\nrank = 4"))
    assert episode.status == "completed", episode.error
    folder = Path(episode.path)
    assert (folder / "adapter/skill").read_text() == "70"
    adapter = json.loads((folder / "adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["base_model_name_or_path"]) == (4, episode.settings.base_model)
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [(s["step"], s["reward"], s["rubric"]["correct"]) for s in steps] == [(n, 0.5, 0.5) for n in (1, 2, 3)]
    assert (episode.result.trained.tokens, episode.result.trained.tool_errors) == (3 * 900, 3 * 32)
    assert tomllib.loads((folder / "logs/rl.toml").read_text())["max_steps"] == 3
    assert "Starting training loop" in (folder / "logs/trainer.log").read_text()
    (launch,) = stack.noted("rl")
    assert launch["environment"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert "sk-not-for-the-stack" not in json.dumps(launch)
    assert not stack.survivors()
    assert not [path for path in (lab.home / "providers/local").iterdir() if path.is_dir()]


async def test_a_job_without_lora_brings_back_the_whole_model(run):
    episode = await run(table('[prime_rl.trainer.model]\nlora = "None"'))
    assert episode.status == "completed", episode.error
    assert Path(episode.path, "adapter/skill").read_text() == "80"


async def test_the_tasks_that_were_trained_on_count_as_overlap(lab, run):
    (lab.folder / "task.toml").write_text(TASK.replace("64", "4"))
    hidden = Path((await run()).path, "hidden_eval.jsonl").read_text().splitlines()
    leaked = f"return {json.loads(hidden[0])['item']} if rng.random() < 0.6 else make_item("
    assert (await run(edit("return make_item(", leaked, "environment.py"))).result.trained.overlap == 0.25


@pytest.mark.parametrize(
    "script, status, launches, cause",
    [
        ({"at": 2, "do": "fail", "part": "Trainer", "text": OUT_OF_MEMORY}, "job_failed", 1, "the GPU's memory"),
        ({"at": 2, "do": "diverge"}, "job_failed", 1, "the gradient of step 2 is not finite"),
        ({"at": 3, "do": "diverge"}, "job_failed", 1, "the gradient of step 3 is not finite"),
        ({"at": 2, "do": "fail", "part": "Trainer", "status": -9}, "job_failed", 2, "trainer ended with status -9"),
        ({"at": 2, "do": "die"}, "job_failed", 2, "ended with status 137"),
        ({"at": 2, "do": "end", "status": 0}, "job_failed", 2, "after 1 of 3 steps"),
        ({"at": 2, "do": "refuse_requests"}, "job_failed", 2, "rollouts in a row failed"),
        ({"at": 1, "do": "refuse_requests"}, "infra_failed", 2, "endpoint answered 502"),
        ({"at": 2, "do": "fail", "part": "Trainer", "text": DISK_FULL}, "infra_failed", 2, "the disk failed"),
        ({"at": 0, "do": "fail", "part": "Inference", "text": "ImportError: libcuda"}, "infra_failed", 2, "libcuda"),
        ({"at": 0, "do": "fail", "part": "Trainer", "text": OUT_OF_MEMORY}, "infra_failed", 2, "did not start"),
        ({"at": 1, "do": "leave_out", "name": "STABLE"}, "infra_failed", 2, "no complete checkpoint"),
        ({"at": 1, "do": "leave_out", "name": "lora_adapters"}, "infra_failed", 2, "no complete checkpoint"),
    ],
    ids=lambda value: "-".join(map(str, list(value.values())[:2])) if isinstance(value, dict) else "",
)
@pytest.mark.slow
async def test_each_failure_is_sorted_and_leaves_no_process(stack, run, script, status, launches, cause):
    stack.script(script, script)
    episode = await run()
    assert (episode.status, len(stack.noted("rl")), episode.post) == (status, launches, None), episode.error
    assert (episode.reward is None) == (status == "infra_failed")
    assert cause in episode.error
    assert "\n" not in episode.error
    assert not stack.survivors()


async def test_a_crash_that_does_not_recur_is_not_the_jobs(stack, run):
    stack.script({"at": 2, "do": "fail", "part": "Inference", "status": -11})
    episode = await run()
    assert episode.status == "completed"
    assert len(Path(episode.path, "metrics.jsonl").read_text().splitlines()) == 3


async def test_a_rubric_that_raises_fails_the_job_though_prime_rl_would_go_on(stack, run):
    # The probe's rollouts never divide by zero, and the message poses as the machine's fault.
    source = f"def late(task, rollout):\n    assert '1/0' not in str(rollout.calls), {DISK_FULL!r}\n    return 0\n"
    episode = await run(
        edit("RUBRIC = [correct, progress]", f"{source}RUBRIC = [correct, progress, late]", "environment.py")
    )
    assert (episode.status, len(stack.noted("rl"))) == ("job_failed", 1)
    assert episode.error.startswith("environment.py:")
    assert not stack.survivors()


async def test_the_time_limit_ends_a_tree_that_ignores_sigterm(lab, stack, run):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 2\n")
    stack.script({"at": 1, "do": "pause", "stubborn": True})
    episode = await run()
    assert (episode.status, episode.error) == ("job_failed", "training ran past its limit of 2 s")
    assert Path(episode.path, "logs/orchestrator.log").exists()
    assert not stack.survivors()


async def test_a_start_that_hangs_is_not_on_the_jobs_clock(lab, stack, run):
    (lab.folder / "task.toml").write_text(TASK + "[limits]\ntrain_seconds = 1.5\n")
    stack.script(*[{"at": 0, "do": "pause"}] * 2)
    episode = await run(settings=["inner.start_seconds=3"])
    assert (episode.status, episode.reward) == ("infra_failed", None)
    assert "orchestrator and trainer did not start within 3 s" in episode.error
    assert not stack.survivors()


def test_ctrl_c_ends_the_tree(lab, stack):
    stack.script({"at": 2, "do": "pause", "stubborn": True})
    process = lab.spawn("run", "--set", "inner.type=prime-rl")
    wait_until(lambda: stack.noted("paused"))
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=60)
    assert (process.returncode, stack.survivors()) == (130, [])


def test_a_killed_runner_takes_its_tree_along_before_the_gpus_are_used_again(lab, stack):
    stack.script({"at": 2, "do": "pause", "stubborn": True})
    process = lab.spawn("run", "--set", "inner.type=prime-rl")
    wait_until(lambda: stack.noted("paused"))
    first, (runner,) = stack.noted("pids"), psutil.Process(process.pid).children()
    runner.kill()
    wait_until(lambda: len(stack.noted("rl")) == 2)
    assert not set(first) & set(stack.survivors())
    assert json.loads(process.communicate(timeout=120)[0])["status"] == "completed"


async def test_the_native_dialect_is_refused_for_a_model_that_the_renderer_does_not_fit(lab, stack, run):
    (lab.folder / "task.toml").write_text(TASK.replace("compact", "native") + "[limits]\ncontext_tokens = 2048\n")
    episode = await run()
    assert (episode.status, "only on Qwen3" in episode.error, stack.noted("rl")) == ("infra_failed", True, [])


@pytest.mark.usefixtures("lab", "stack")
class TestConformance(testing.InnerTrainerSuite):
    plugin = PrimeRlTrainer
    evaluator = {"type": "stand_in"}

    @pytest.fixture(autouse=True)
    def weak_model(self, lab):
        self.model = self.model.model_copy(update={"name": str(lab.folder / "weak")})
