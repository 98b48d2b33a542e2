"""Tests of the code paths that need an NVIDIA GPU."""

from pathlib import Path

import pytest
import torch

from learners import make_learner, relative_gradient_error
from stand_ins import SUBMIT, Script
from toy_models import BREVITY_JOB_EDITS, length_reduction, make_length_aware_toy, make_toy
from trainwright.json_lines import read_json_lines
from trainwright_torch.config import Runtime

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("auto", 0.1)])
async def test_the_gradient_matches_transformers_on_the_gpu(tmp_path, architecture, dtype, tolerance):
    learner = make_learner(make_toy(tmp_path / "toy", architecture), Runtime(dtype=dtype))
    expected_dtype = torch.float32 if dtype == "float32" else torch.bfloat16
    assert (learner.device.type, learner.dtype) == ("cuda", expected_dtype)
    assert await relative_gradient_error(learner) < tolerance


async def test_a_job_learns_and_is_scored_on_the_gpu_in_bfloat16(lab, tmp_path):
    toy = make_length_aware_toy(tmp_path / "toy")
    limits = "[limits]\nmax_tokens = 4\ngpu_memory_gb = 1"
    (lab.folder / "task.toml").write_text(f"family = 'calc_chain'\neval_items = 300\nmodels = [{toy!r}]\n{limits}")
    episode = await lab.episode(Script(*BREVITY_JOB_EDITS, SUBMIT), "inner.type=torch", "evaluator.type=torch")
    assert episode.status == "completed", episode.error
    assert episode.result.hardware.startswith(f"{torch.cuda.get_device_name()}, bfloat16")
    assert length_reduction(read_json_lines(Path(episode.path, "metrics.jsonl"))) > 0.15


async def test_the_agent_trains_and_resumes_on_the_gpu(lab, toy):
    overrides = ("provider.type=simulator", f"outer.model={toy}", "outer.max_tokens=4", "outer.warm_start_steps=2")
    async with lab.engine(*overrides, "outer.device=cuda", "outer.steps=1") as engine:
        await engine.train()
    async with lab.engine(*overrides, "outer.device=cuda", "outer.steps=2") as engine:
        resumed = await engine.train("latest")
    assert len(resumed["steps"]) == 2
