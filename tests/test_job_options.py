"""A job means the same to every trainer, and the keys of jobs that were stored earlier stay valid."""

from dataclasses import replace

import pytest

import trainwright as tw
from trainwright.jobs.released_options import released_options


@pytest.mark.parametrize("trainer", ["torch", "prime-rl"])
def test_a_trainer_keeps_the_defaults_and_bounds_of_the_released_options(trainer):
    limits = tw.Limits(max_lora_rank=4, max_learning_rate=0.5, max_temperature=1.5, max_tokens=77)
    declared, released = tw.Registry().get("inner_trainer", trainer)().job_options(limits), released_options(limits)
    shared = declared.keys() & released.keys()
    assert {"trainer.optim.type", "trainer.model.lora.rank"} <= shared
    for key in shared:
        assert set(declared[key].choices) <= set(released[key].choices), key
        assert replace(declared[key], choices=(), hint="") == replace(released[key], choices=(), hint=""), key


def test_both_trainers_offer_the_same_lora_modules():
    key = "trainer.model.lora.target_modules"
    torch, prime_rl = (tw.Registry().get("inner_trainer", name)() for name in ("torch", "prime-rl"))
    assert torch.job_options(tw.Limits())[key] == prime_rl.job_options(tw.Limits())[key]
