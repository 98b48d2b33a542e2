"""The paths that a GPU takes keep every tensor on the model's device. These tests need no GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import pretend_gpu
from learners import ARCHITECTURES
from pretend_gpu_work import add_tensors_of_two_devices, gradient_error_in_bfloat16, sample_and_train, use_pretend_gpu
from toy_models import make_toy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_pretend_gpu():
    """Return a function that calls a function in a process whose learners are on the pretend GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_pretend_gpu) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def test_the_pretend_gpu_refuses_a_tensor_on_the_cpu(on_pretend_gpu):
    with pytest.raises(RuntimeError, match="same device"):
        on_pretend_gpu(add_tensors_of_two_devices)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampling_and_both_methods_give_the_results_of_the_cpu(on_pretend_gpu, tmp_path, architecture):
    toy = make_toy(tmp_path / "toy", architecture, **ARCHITECTURES[architecture])
    device, uses_prefix_tree, replies, sft, grpo = on_pretend_gpu(sample_and_train, toy)
    _, _, cpu_replies, cpu_sft, cpu_grpo = sample_and_train(toy)
    # A learner falls back to the general path on any error, so a tensor on the wrong device could otherwise go unseen.
    assert (device, uses_prefix_tree) == (pretend_gpu.NAME, architecture != "mistral")
    assert replies == cpu_replies
    assert sft == pytest.approx(cpu_sft, rel=1e-3)
    assert grpo == pytest.approx(cpu_grpo, rel=1e-2)
    assert on_pretend_gpu(gradient_error_in_bfloat16, toy) < 0.1
