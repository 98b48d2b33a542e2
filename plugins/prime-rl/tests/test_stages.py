"""Trains jobs with stages through the real job runner, with stand-ins for `sft` and `rl` and a real tiny model."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from stand_ins import SUBMIT, Script
from trainwright_prime_rl.templates import join_stages

LAYER = "model.layers.0.self_attn.q_proj"
SFT = '[[stage]]\nmethod = "sft"\nsteps = 2\nbatch_size = 3\n'
GRPO = '[[stage]]\nmethod = "grpo"\nsteps = 1\nbatch_size = 2\ngroup_size = 2\n'
SIMULATED_TORCH = ("inner.type=torch", "provider.type=simulator")


@pytest.fixture
def model(lab, toy):
    """Make the lab's model a real one, and allow both methods."""
    folder = lab.folder / "weak"
    shutil.copytree(toy, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"skill": 20}))
    lab.allow(methods=["sft", "grpo"])
    return folder


@pytest.fixture
def run(lab, prime_rl, model):
    """Return a function that plays an episode whose job.toml has these tables."""

    async def run(*tables, settings=("inner.type=prime-rl",)):
        job_toml = "\n".join([f"base_model = {json.dumps(lab.engine().task().models[0].name)}", *tables])
        return await lab.episode(Script(("write_file", {"path": "job.toml", "content": job_toml}), SUBMIT), *settings)

    return run


def metrics_of(episode):
    return [json.loads(line) for line in Path(episode.path, "metrics.jsonl").read_text().splitlines()]


def assert_continues_each_stage(prime_rl, model, adapter):
    """Check that each stage began where the one before ended, and that PEFT loads the end of the last one."""
    weight = load_file(model / "model.safetensors")[f"{LAYER}.weight"]
    for stage in prime_rl.recorded("weights"):
        np.testing.assert_allclose(stage["before"], weight, atol=1e-5)
        weight = stage["after"]
    network = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(model), adapter)
    np.testing.assert_allclose(network.merge_and_unload().get_parameter(f"{LAYER}.weight").detach(), weight, atol=1e-5)


@pytest.mark.slow
async def test_sft_trains_each_step_on_its_own_demonstrations_with_loss_only_on_the_replies(prime_rl, run, model):
    episode = await run(SFT)
    assert episode.status == "completed", episode.error
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    steps = prime_rl.recorded("sft_steps")
    assert [len(samples) for samples in steps] == [3, 3]
    assert len({str(tokens) for samples in steps for tokens, _ in samples}) == 6
    for tokens, trained in steps[0]:
        *replies, rest = tokenizer.decode(trained).split("<|im_end|>")
        assert all(reply.startswith("calc(") for reply in replies[:-1])
        assert replies[-1].startswith("answer(") and not rest
        assert all(f"<|im_start|>assistant\n{reply}<|im_end|>" in tokenizer.decode(tokens) for reply in replies)
    assert [(line["method"], line["loss"]) for line in metrics_of(episode)] == [("sft", 1.0), ("sft", 0.5)]
    assert Path(episode.path, "logs/sft.toml").exists()
    assert not prime_rl.recorded("rl") and not prime_rl.running_pids()


@pytest.mark.slow
async def test_an_sft_loss_that_is_not_finite_fails_the_job(prime_rl, run):
    prime_rl.set_script(sft_launches=[{"at": 2, "do": "diverge"}])
    episode = await run(SFT)
    assert episode.status == "job_failed"
    assert "step 2 is not finite" in episode.error


@pytest.mark.slow
async def test_a_crash_in_a_later_stage_resumes_there_and_the_adapter_holds_every_stage(prime_rl, run, model):
    prime_rl.set_script({"at": 1, "do": "fail", "component": "Inference", "status": -11})
    episode = await run("[prime_rl.trainer.model.lora]\nrank = 4\ntarget_modules = ['q_proj']", SFT, GRPO)
    assert episode.status == "completed", episode.error
    assert (len(prime_rl.recorded("sft")), len(prime_rl.recorded("rl"))) == (1, 2)
    assert [(line["step"], line["stage"]) for line in metrics_of(episode)] == [(1, 1), (2, 1), (3, 2)]
    assert Path(episode.path, "logs/stage-2/rl.toml").exists()
    assert_continues_each_stage(prime_rl, model, Path(episode.path, "adapter"))


@pytest.mark.slow
async def test_a_job_that_extends_a_finished_job_trains_only_its_new_stage(prime_rl, run):
    await run('[prime_rl.trainer.model]\nlora = "None"', GRPO)
    episode = await run('[prime_rl.trainer.model]\nlora = "None"', GRPO, GRPO)
    assert episode.status == "completed", episode.error
    assert len(prime_rl.recorded("rl")) == 2
    assert Path(episode.path, "adapter/config.json").exists()


@pytest.mark.slow
async def test_the_stages_share_one_time_limit(lab, prime_rl, run):
    with (lab.folder / "task.toml").open("a") as file:
        file.write("[limits]\ntrain_seconds = 5\n")
    prime_rl.set_shell_program("python", 'case "$2" in merge) cp -r "$4" "$5";; *) echo \'{"vllm": "0"}\';; esac')
    slow = {"at": 1, "do": "hang", "seconds": 3}
    prime_rl.set_script(slow, slow)
    episode = await run('[prime_rl.trainer.model]\nlora = "None"', GRPO, GRPO)
    assert (episode.status, episode.error) == ("job_failed", "training ran past its limit of 5 s")


@pytest.mark.slow
def test_a_job_of_the_torch_trainer_is_exported_as_a_script_that_trains_every_stage(lab, prime_rl, run, model):
    stages = (SFT + "max_seconds = 60\nstop_on_collapse = true", GRPO, GRPO)
    episode = asyncio.run(run(*stages, settings=SIMULATED_TORCH))
    folder = Path(lab.json("export", "job", episode.id, "my job")["path"])
    texts = [path.read_text("utf-8") for path in folder.rglob("*") if path.is_file()]
    assert not any("import trainwright" in text or "from trainwright" in text for text in texts)
    path = f"{prime_rl.folder / '.venv/bin'}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["sh", folder / "train.sh"], check=True, env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "0"}
    )
    assert [len(samples) for samples in prime_rl.recorded("sft_steps")] == [3, 3]
    assert "`stage-3/trained`" in (folder / "README.md").read_text()
    assert_continues_each_stage(prime_rl, model, folder / "stage-3/trained")


def test_a_kl_penalty_is_not_exported_silently(lab, run):
    episode = asyncio.run(run(GRPO + "kl_penalty = 0.1", settings=SIMULATED_TORCH))
    assert "prime-rl has no kl_penalty" in lab.json("export", "job", episode.id, "out", code=1)["error"]


def test_adapters_whose_ranks_add_up_to_more_than_vllm_serves_become_a_whole_model(toy, folder):
    base = Path(toy)
    config = peft.LoraConfig(r=300, lora_alpha=30, target_modules=["q_proj"], init_lora_weights=False)
    network = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    network.save_pretrained(folder / "adapter")
    join_stages.merge(base, folder / "adapter", folder / "start")
    join_stages.add(folder / "start", folder / "adapter", folder / "adapter", folder / "result")
    layer = network.get_submodule(f"base_model.model.{LAYER}")
    result = transformers.AutoModelForCausalLM.from_pretrained(folder / "result")
    torch.testing.assert_close(
        result.get_parameter(f"{LAYER}.weight"), layer.weight + 2 * layer.get_delta_weight("default")
    )
