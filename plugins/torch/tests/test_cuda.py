"""Tests that need an NVIDIA GPU. They download nothing, and `gpu_report.py` writes their results to a file."""

import gc
import time
from pathlib import Path

import pytest
import torch

from learners import (
    ARCHITECTURES,
    FAMILIES,
    ON_THE_FAST_PATH,
    frozen_optimizer,
    gradient_of,
    make_learner,
    reference_logprobs,
    reference_network,
    relative_gradient_error,
    sample_groups,
    sft_gradient_error,
    sft_gradient_of,
)
from random_models import save_random_qwen, train_tokenizer
from stand_ins import SUBMIT, Script, edit
from toy_models import BREVITY_JOB_EDITS, length_reduction, make_length_aware_toy, make_toy
from trainwright.json_lines import read_json_lines
from trainwright_torch.config import Runtime
from trainwright_torch.cuda_graphs import GraphRecorder
from trainwright_torch.grpo import grpo_step, supervised_step

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]

in_both_precisions = pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("auto", 0.1)])
TORCH = ("inner.type=torch", "evaluator.type=torch")


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_random_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def limit_memory():
    """Return a function that lets this process use only so many gigabytes of the GPU."""

    def limit(gigabytes):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / torch.cuda.mem_get_info()[1]))

    yield limit
    limit(1e6)


def toy_learner(folder, tokenizer, architecture, dtype):
    toy = make_toy(folder / "toy", architecture, tokenizer=tokenizer, **ARCHITECTURES[architecture])
    learner = make_learner(toy, Runtime(dtype=dtype))
    assert (learner.device.type, learner.uses_prefix_tree) == ("cuda", architecture != "mistral")
    return learner


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@in_both_precisions
async def test_grpo_has_the_gradient_of_transformers(tmp_path, tokenizer, architecture, dtype, tolerance):
    assert await relative_gradient_error(toy_learner(tmp_path, tokenizer, architecture, dtype)) < tolerance


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@in_both_precisions
def test_sft_has_the_gradient_of_transformers(tmp_path, tokenizer, architecture, dtype, tolerance):
    learner = toy_learner(tmp_path, tokenizer, architecture, dtype)
    assert sft_gradient_error(learner, sample_groups(learner, 16, 40)) < tolerance


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ARCHITECTURES])
@in_both_precisions
def test_other_families_have_the_gradient_of_transformers(tmp_path, tokenizer, family, dtype, tolerance):
    toy = make_toy(tmp_path / "toy", family, tokenizer=tokenizer, **FAMILIES[family])
    learner = make_learner(toy, Runtime(dtype=dtype))
    assert (learner.device.type, learner.uses_prefix_tree) == ("cuda", family in ON_THE_FAST_PATH)
    samples = sample_groups(learner, 8, 12)
    # In bfloat16, plain transformers itself can miss the tolerance. It does so for Qwen3.5's linear attention.
    exact = sft_gradient_of(reference_network(learner).float(), samples)
    error_of_transformers = (sft_gradient_of(reference_network(learner), samples) - exact).norm() / exact.norm()
    assert sft_gradient_error(learner, samples) < max(tolerance, 1.5 * error_of_transformers)


def test_greedy_replies_repeat_in_bfloat16(qwen):
    learner = make_learner(qwen, Runtime())
    assert sample_groups(learner, 64, 80, temperature=0.0) == sample_groups(learner, 64, 80, temperature=0.0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_replies_are_those_of_transformers(tmp_path, tokenizer, architecture):
    learner = toy_learner(tmp_path, tokenizer, architecture, "float32")
    reference = reference_network(learner)
    for sample in sample_groups(learner, 24, 80, temperature=0.0):
        logits = reference(torch.tensor([sample.tokens], device="cuda")).logits[0]
        start = sample.sampled_positions[0]
        assert list(sample.tokens[start:]) == logits[start - 1 : -1].argmax(-1).tolist()


@in_both_precisions
def test_a_model_of_real_size_has_the_logprobs_and_gradient_of_transformers(qwen, dtype, tolerance, record_property):
    learner = make_learner(qwen, Runtime(dtype=dtype))
    assert learner.fused_decoder is not None
    samples, reference = sample_groups(learner, 16, 80), reference_network(learner).float()
    with torch.no_grad():
        expected = torch.cat([reference_logprobs(reference, sample, 1.0) for sample in samples]).cpu()
    del reference
    gap = float((torch.tensor([value for sample in samples for value in sample.logprobs]) - expected).abs().max())
    error = sft_gradient_error(learner, samples)
    record_property("measured", f"log-probabilities within {gap:.2g}, and the gradient within {error:.2g}")
    assert gap < tolerance and error < tolerance


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@in_both_precisions
def test_replayed_passes_have_the_gradient_of_transformers(tmp_path, tokenizer, architecture, dtype, tolerance):
    learner = toy_learner(tmp_path, tokenizer, architecture, dtype)
    for count in [3, 4, 16, 15] * 3:  # Two sizes take turns, and sampling replays its own graphs between them.
        assert sft_gradient_error(learner, sample_groups(learner, count, 24)) < tolerance
        for parameter in learner.trainable_parameters():
            parameter.data.normal_(std=0.02)
    assert len(learner.graphed_passes._recordings) >= 2


def test_an_old_graph_that_becomes_garbage_does_not_spoil_a_recording():
    number = torch.ones(1, device="cuda")
    cycle = [GraphRecorder().record(lambda: number + 1)]
    cycle.append(cycle)
    holder, thresholds = [cycle], gc.get_threshold()
    del cycle

    def doubled():
        holder.clear()
        return [number * 2, [[] for _ in range(1_000_000)]][0]

    gc.set_threshold(100, 1, 1)
    try:
        replay = GraphRecorder().record(doubled)
    finally:
        gc.set_threshold(*thresholds)
    number.fill_(4)
    assert replay().item() == 8 and gc.isenabled()


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_sampling_and_training_use_the_memory_efficient_attention_kernel(qwen, dtype):
    """The other kernels that take a mask are cuDNN's, which plans each shape anew, and plain matrix products."""
    learner = make_learner(qwen, Runtime(dtype=dtype))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        supervised_step(learner, frozen_optimizer(learner), sample_groups(learner, 8, 6))
    kernels = {event.key for event in profile.key_averages() if event.key.startswith("aten::_scaled_dot_product")}
    assert {kernel.removesuffix("_backward") for kernel in kernels} == {"aten::_scaled_dot_product_efficient_attention"}


def test_a_large_step_is_sized_to_fit_a_small_gpu_at_the_first_attempt(qwen, limit_memory, capsys, record_property):
    limit_memory(5)
    learner, started = make_learner(qwen, Runtime()), time.perf_counter()
    metrics = grpo_step(learner, frozen_optimizer(learner), sample_groups(learner, 256, 192), 1.0, 1.0)
    peak_gb = torch.cuda.max_memory_allocated() / 1e9
    record_property("measured", f"{time.perf_counter() - started:.0f} s, with at most {peak_gb:.1f} of 5 GB")
    assert metrics["samples_trained"] == 256 and metrics["logprob_gap"] < 0.2
    assert "ran out of memory" not in capsys.readouterr().out


def test_passes_shrink_when_memory_runs_out_and_the_gradient_stays_the_same(qwen, limit_memory, capsys):
    learner = make_learner(qwen, Runtime())
    samples = sample_groups(learner, 64, 96)
    grpo_step(learner, frozen_optimizer(learner), samples, 1.0, 1e9)
    expected = gradient_of(learner.network)
    limit_memory(3)
    grpo_step(learner, frozen_optimizer(learner), samples, 1.0, 1e9)
    assert "ran out of memory" in capsys.readouterr().out
    assert (gradient_of(learner.network) - expected).norm() < 0.1 * expected.norm()


def test_sampling_shrinks_when_memory_runs_out(qwen, limit_memory, capsys):
    learner = make_learner(qwen, Runtime())
    limit_memory(3)
    samples = sample_groups(learner, 128, 128)
    assert "ran out of memory" in capsys.readouterr().out
    assert grpo_step(learner, frozen_optimizer(learner), samples, 1.0, 1.0)["logprob_gap"] < 0.2


def write_task(lab, model):
    limits = "[limits]\nmax_tokens = 4\ngpu_memory_gb = 1"
    (lab.folder / "task.toml").write_text(f"family = 'calc_chain'\neval_items = 300\nmodels = [{model!r}]\n{limits}")


async def test_a_job_learns_and_is_scored(lab, tmp_path, tokenizer, record_property):
    write_task(lab, make_length_aware_toy(tmp_path / "toy", tokenizer))
    episode = await lab.episode(Script(*BREVITY_JOB_EDITS, SUBMIT), *TORCH)
    assert episode.status == "completed", episode.error
    assert episode.result.hardware.startswith(torch.cuda.get_device_name())
    reduction = length_reduction(read_json_lines(Path(episode.path, "metrics.jsonl")))
    record_property("measured", f"the replies became {reduction:.0%} shorter")
    assert reduction > 0.15


REWARD_FOR_REFUSALS = """
def refused(task, rollout):
    refusals = 0
    for path in ("/dev/nvidiactl", {private_file!r}):
        try:
            open(path, "rb").close()
        except PermissionError:
            refusals += 1
    return refusals / 2

RUBRIC = [correct, progress, refused]
"""


async def test_the_sandbox_keeps_a_jobs_code_from_the_gpu_and_from_files(lab, tmp_path, tokenizer):
    write_task(lab, make_toy(tmp_path / "toy", tokenizer=tokenizer))
    rubric = REWARD_FOR_REFUSALS.format(private_file=str(lab.folder / "task.toml"))
    agent = Script(edit("RUBRIC = [correct, progress]", rubric, "environment.py"), SUBMIT)
    episode = await lab.episode(agent, *TORCH)
    assert episode.status == "completed", (episode.error, agent.replies)
    steps = read_json_lines(Path(episode.path, "metrics.jsonl"))
    assert {step["rubric"]["refused"] for step in steps} == {1.0}


async def test_the_agent_trains_and_resumes(lab, tmp_path, tokenizer):
    toy = make_toy(tmp_path / "toy", tokenizer=tokenizer)
    overrides = ("provider.type=simulator", f"outer.model={toy}", "outer.max_tokens=4", "outer.warm_start_steps=2")
    async with lab.engine(*overrides, "outer.device=cuda", "outer.steps=1") as engine:
        await engine.train()
    async with lab.engine(*overrides, "outer.device=cuda", "outer.steps=2") as engine:
        resumed = await engine.train("latest")
    assert len(resumed["steps"]) == 2
