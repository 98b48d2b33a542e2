"""The supervised step for CPUs must make the same update as the plain one."""

import pytest
import torch

from learners import make_learner, sample_conversations
from trainwright_torch.cpu_sft import shared_step
from trainwright_torch.grpo import samples_from_turns, supervised_step


@pytest.mark.parametrize("cores, mixes_precision, tolerance", [(1, False, 1e-4), (2, False, 1e-4), (2, True, 0.1)])
async def test_shares_give_the_gradient_of_the_whole_batch(toy, cores, mixes_precision, tolerance):
    learner = make_learner(toy)
    learner.mixes_precision, learner.max_training_nodes = mixes_precision, 200
    conversations = await sample_conversations(learner, count=7)
    samples = [sample for turns in conversations for sample in samples_from_turns(turns, 1.0)]

    def gradient(step):
        metrics = step(learner, torch.optim.SGD(learner.trainable_parameters(), lr=0), samples, 1e9)
        return metrics["loss"], torch.cat([parameter.grad.flatten() for parameter in learner.trainable_parameters()])

    expected_loss, expected = gradient(supervised_step)
    usual = torch.get_num_threads()
    torch.set_num_threads(cores)
    try:
        (loss, actual), (_, again) = gradient(shared_step), gradient(shared_step)
        assert torch.get_num_threads() == cores
    finally:
        torch.set_num_threads(usual)
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert torch.equal(actual, again)
