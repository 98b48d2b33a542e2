import pytest

from trainwright import testing
from trainwright.testing import record
from trainwright_reward_strict import StrictJobQuality, StrictTokenCost, StrictValidation


class TestValidation(testing.RewardSuite):
    plugin = StrictValidation


class TestJobQuality(testing.RewardSuite):
    plugin = StrictJobQuality


class TestTokenCost(testing.RewardSuite):
    plugin = StrictTokenCost


def test_validation_is_paid_only_if_the_job_completes():
    assert [StrictValidation().score(record(post, attempts=2)) for post in (0.0, None)] == [0.9, 0]


def test_job_quality_uses_the_lower_end_of_the_uplift_interval():
    # 20 of 100 items improved, so the lower end is 20/102 - 1.96 * sqrt((21/102 - (20/102)**2) / 102) = 0.1167.
    assert StrictJobQuality().score(record(0.6)) == pytest.approx(0.25 * 0.6 + 0.75 * 1.1167 / 2, abs=1e-4)
    assert StrictJobQuality().score(record(None)) == 0


def test_cost_is_counted_in_tokens_and_not_in_seconds():
    term = StrictTokenCost(StrictTokenCost.Config(token_limit=1000))
    assert term.score(record(0.9, tokens=250, seconds=1)) == term.score(record(0.9, tokens=250, seconds=1700)) == 0.75
    assert term.score(record(0.9, tokens=2000)) == 0


def test_a_gain_within_the_noise_earns_nothing_for_being_cheap():
    assert StrictTokenCost().score(record(0.42, tokens=1)) == 0


def test_the_strict_terms_can_be_selected_in_the_config(lab):
    weights = "reward.weights={strict_validation = 0.35, strict_job_quality = 0.6, strict_token_cost = 0.05}"
    episode = lab.json("run", "--set", weights)
    assert episode["terms"]["strict_job_quality"] == 0.25 * episode["post"] + 0.75 * (1 + episode["uplift_ci"][0]) / 2
    assert sorted(episode["terms"]) == ["strict_job_quality", "strict_token_cost", "strict_validation"]
