import pytest

import trainwright as tw
from trainwright import testing
from trainwright.episodes.reward import configured_reward
from trainwright_reward_standard import JobQuality, TrainSpeed, Validation


class TestValidation(testing.RewardSuite):
    plugin = Validation


class TestJobQuality(testing.RewardSuite):
    plugin = JobQuality


class TestTrainSpeed(testing.RewardSuite):
    plugin = TrainSpeed


def scored_episode(post, attempts=1, time_used=0.5, overrides=()):
    """Score an episode whose baseline is 0.4. A `post` of None means that the job crashed."""
    record = testing.record(post, attempts=attempts, seconds=1800 * time_used)
    return configured_reward(tw.load_settings(overrides=overrides), tw.Registry()).apply(record)


def test_the_default_terms_and_weights_match_a_worked_example():
    record = scored_episode(0.45, attempts=3, time_used=0.2)
    assert record.terms == pytest.approx({"validation": 0.81, "job_quality": 0.50625, "train_speed": 0.4})
    assert record.reward == pytest.approx(0.60725)


def test_a_failed_job_is_paid_for_validation_alone():
    assert scored_episode(None).terms == {"validation": 1, "job_quality": 0, "train_speed": 0}


def test_at_equal_attempts_even_the_worst_finished_job_beats_a_crash():
    assert scored_episode(0.0, time_used=1).reward > scored_episode(None).reward


def test_a_slow_small_gain_beats_an_instant_job_that_learns_nothing():
    assert scored_episode(0.45, time_used=1).reward > scored_episode(0.4, time_used=0).reward


def test_a_gain_on_the_second_attempt_beats_no_gain_on_the_first():
    assert scored_episode(0.6, attempts=2, time_used=1).reward > scored_episode(0.4, time_used=0).reward


def test_weights_and_terms_can_be_changed_in_the_config():
    overrides = [
        "reward.weights={validation = 2, job_quality = 1}",
        "reward.terms.validation.decay=0.5",
        "reward.terms.job_quality={post_share = 0, uplift_scale = 0.4}",
    ]
    record = scored_episode(0.6, attempts=2, overrides=overrides)
    assert record.terms == pytest.approx({"validation": 0.5, "job_quality": 0.75})
    assert record.reward == pytest.approx(1.75)
