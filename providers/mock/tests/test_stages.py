"""Tests that the mock's scores and times apply to each stage of a job."""

import statistics

import pytest

import trainwright as tw
from clouds import bundle
from trainwright_mock.config import MockConfig
from trainwright_mock.learning import scores, simulate_training


def bundle_with_stages(*learning_rates):
    """Return a bundle whose job has one stage of 4 steps for each learning rate."""
    stages = [tw.StoredStage(method="sft", steps=4, batch_size=32, learning_rate=rate) for rate in learning_rates]
    original = bundle()
    top_level = {"stage": tuple(stages), "steps": 4 * len(stages), "learning_rate": learning_rates[0]}
    job = original.job.model_copy(update={"settings": original.job.settings.model_copy(update=top_level)})
    return original.model_copy(update={"job": job, "items": ({},) * 1000})


def mean_score(*learning_rates):
    return statistics.fmean(scores(bundle_with_stages(*learning_rates)))


def test_each_stage_continues_from_the_last_with_its_own_settings():
    assert mean_score(3e-4, 3e-4) > mean_score(3e-4) + 0.05
    assert mean_score(3e-4, 0) == mean_score(3e-4)
    assert mean_score(3e-4, 1e-1) < 0.1


def test_each_stage_takes_its_own_time_and_tokens():
    config = MockConfig(job_minutes=(0.1, 0.1), stragglers=0)
    one = simulate_training(bundle_with_stages(3e-4), config, pace=1)
    three = simulate_training(bundle_with_stages(3e-4, 3e-4, 3e-4), config, pace=1)
    assert (one.seconds, three.seconds) == pytest.approx((6, 18))
    assert three.tokens == 3 * one.tokens
