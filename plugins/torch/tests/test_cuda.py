"""The paths that only an NVIDIA GPU takes."""

from pathlib import Path

import pytest
import torch

from learners import gradient_error, learner_of
from stand_ins import SUBMIT, Script
from toy_models import PAID_FOR_BREVITY, make_pupil, make_toy, shrinkage
from trainwright.disk import read_lines
from trainwright_torch.config import Runtime

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("auto", 0.1)])
async def test_the_gradient_is_that_of_plain_transformers(tmp_path, architecture, dtype, tolerance):
    learner = learner_of(make_toy(tmp_path / "toy", architecture), Runtime(dtype=dtype))
    assert (learner.device.type, learner.dtype) == ("cuda", torch.float32 if dtype == "float32" else torch.bfloat16)
    assert await gradient_error(learner) < tolerance


async def test_a_job_learns_and_is_scored_on_the_gpu_in_bfloat16(lab, tmp_path):
    toy = make_pupil(tmp_path / "pupil")
    limits = "[limits]\nmax_tokens = 4\ngpu_memory_gb = 1"
    (lab.folder / "task.toml").write_text(f"family = 'calc_chain'\neval_items = 300\nmodels = [{toy!r}]\n{limits}")
    episode = await lab.episode(Script(*PAID_FOR_BREVITY, SUBMIT), "inner.type=torch", "evaluator.type=torch")
    assert episode.status == "completed", episode.error
    assert episode.result.hardware.startswith(f"{torch.cuda.get_device_name()}, bfloat16")
    assert shrinkage(read_lines(Path(episode.path, "metrics.jsonl"))) > 0.15


async def test_the_agent_trains_on_the_gpu(lab, toy):
    overrides = ("provider.type=simulator", f"outer.model={toy}", "outer.max_tokens=4", "outer.warm_start_steps=2")
    async with lab.engine(*overrides, "outer.device=cuda", "outer.steps=1") as engine:
        await engine.train()
    async with lab.engine(*overrides, "outer.device=cuda", "outer.steps=2") as engine:
        assert len((await engine.train("latest"))["steps"]) == 2
