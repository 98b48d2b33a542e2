"""Tests that a job's `[prime_rl]` options reach the optimizer and the learning-rate schedule."""

import pytest
import torch

import trainwright as tw
from trainwright.jobs.options import option_values
from trainwright_torch.optimizer import learning_rate_at, make_optimizer
from trainwright_torch.options import job_options


def with_defaults(options):
    """Return the complete options of a job that sets `options` and has a learning rate of 1."""
    return option_values(tw.JobSettings(base_model="m", learning_rate=1, prime_rl=options), job_options(tw.Limits()))


@pytest.mark.parametrize(
    "scheduler, expected_rates",
    [
        ({}, [1, 1, 1, 1]),
        ({"type": "linear", "warmup_steps": 2, "decay_steps": 2}, [0.5, 1, 1, 0.5]),
        ({"type": "cosine", "warmup_steps": 2, "min_lr": 0.5}, [0.75, 1, 1, 0.75]),
    ],
)
def test_the_learning_rate_follows_the_scheduler_options(scheduler, expected_rates):
    options = with_defaults({f"trainer.scheduler.{key}": value for key, value in scheduler.items()})
    assert [learning_rate_at(step, 4, options) for step in range(4)] == pytest.approx(expected_rates)


def test_the_optimizer_uses_the_jobs_type_momentum_and_weight_decay():
    options = {"trainer.optim.type": "sgd", "trainer.optim.momentum": 0, "trainer.optim.weight_decay": 0.5}
    optimizer = make_optimizer([torch.nn.Parameter(torch.ones(1))], with_defaults(options))
    assert type(optimizer) is torch.optim.SGD
    assert optimizer.defaults["momentum"] == 0
    assert optimizer.defaults["weight_decay"] == 0.5
