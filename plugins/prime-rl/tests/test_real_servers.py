"""Tests the `vllm` evaluator against real servers, and plays episodes with the real prime-rl if there are GPUs."""

import json
import os
import shutil
from pathlib import Path

import psutil
import pytest

import trainwright as tw
from random_models import save_random_qwen
from stand_ins import SUBMIT, Script, edit
from toy_models import BREVITY_REWARD_EDITS
from trainwright_prime_rl import installation, preflight

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

ITEMS = int(os.environ.get("COMPARED_ITEMS", 48))


@pytest.fixture(autouse=True)
def real_plugins(lab):
    """Replace the lab's settings, which choose the stand-in trainer and evaluator."""
    (lab.folder / "trainwright.toml").write_text('[eval]\nseed = "tests"\n')


def needs_gpus(count):
    """Return a mark that skips the test unless there are `count` suitable GPUs, and prime-rl is installed."""
    try:
        preflight.choose_gpus(count)
    except tw.InfrastructureFault as error:
        return pytest.mark.skip(reason=str(error))
    is_installed = (installation.install_folder() / installation.INSTALLED_MARKER).exists()
    return pytest.mark.skipif(not is_installed, reason="`trainwright setup --set inner.type=prime-rl` has not been run")


def assert_the_evaluators_agree(lab):
    """Compare the `torch` and `vllm` evaluators on the same baseline.

    Rounding changes a few greedy replies, whereas a wrong prompt or stop token would change most of them.
    """
    Path("task.toml").write_text(f"family = 'calc_chain'\neval_items = {ITEMS}")
    scores, transcripts = {}, {}
    for name in ("torch", "vllm"):
        (baseline,) = lab.json("baselines", "--task", "task.toml", "--home", name, "--set", f"evaluator.type={name}")
        (path,) = Path(name).glob("jobs/*/hidden_eval.jsonl")
        scores[name] = baseline["score"]
        transcripts[name] = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    same = [first == second for first, second in zip(transcripts["torch"], transcripts["vllm"], strict=True)]
    print(f"{scores}; {sum(same)} of {len(same)} transcripts are the same")
    assert scores["torch"] > 0.1
    assert scores["vllm"] == pytest.approx(scores["torch"], abs=0.05)
    assert sum(same) >= 0.8 * len(same)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")
def test_smollm2_scores_the_same_behind_llama_cpp_as_in_process(lab, prime_rl):
    prime_rl.set_python_program("vllm", "llama_cpp_as_vllm.py")
    assert_the_evaluators_agree(lab)


@needs_gpus(1)
def test_smollm2_scores_the_same_behind_vllm_as_in_process(lab):
    assert_the_evaluators_agree(lab)


@pytest.mark.gpu
@needs_gpus(2)
async def test_a_job_of_two_steps_on_a_random_model(lab, tmp_path):
    model = {"name": save_random_qwen(tmp_path / "qwen", num_hidden_layers=2), "dialect": "compact"}
    limits = {"max_steps": 2, "max_tokens": 8}
    Path("task.json").write_text(
        json.dumps({"family": "calc_chain", "eval_items": 8, "models": [model], "limits": limits})
    )
    episode = await lab.episode(Script(*BREVITY_REWARD_EDITS, SUBMIT), "task=task.json", "inner.type=prime-rl")
    assert_that_the_trained_model_was_scored(lab, episode)


@needs_gpus(2)
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    "task, learning_rate, extra_toml",
    [
        ("calc_chain:tiny", 3e-4, ""),
        ("calc_chain:standard", 1e-4, ""),
        ("calc_chain:standard", 3e-6, '[prime_rl.trainer.model]\nlora = "None"\n'),
    ],
    ids=["compact", "native", "whole model"],
)
async def test_prime_rl_trains_a_job_and_vllm_scores_what_it_saved(lab, task, learning_rate, extra_toml):
    edits = edit("learning_rate = 1e-05", f"learning_rate = {learning_rate}"), edit("[rubric]", f"{extra_toml}[rubric]")
    episode = await lab.episode(Script(*edits, SUBMIT), f"task={task}", "inner.type=prime-rl")
    assert_that_the_trained_model_was_scored(lab, episode)
    assert episode.settings.learning_rate == learning_rate


def assert_that_the_trained_model_was_scored(lab, episode):
    assert episode.status == "completed", episode.error
    assert len(Path(episode.path, "metrics.jsonl").read_text().splitlines()) == episode.settings.steps
    evaluations = {path.read_text() for path in lab.home.glob("jobs/*/hidden_eval.jsonl")}
    assert len(evaluations) == len(list(lab.home.glob("jobs/*/hidden_eval.jsonl"))) > 1, "training changed no answer"
    leftovers = [process for process in psutil.process_iter(["cwd"]) if str(lab.home) in (process.info["cwd"] or "")]
    assert not leftovers
