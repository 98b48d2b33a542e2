"""Tests the statistics on synthetic data whose true values are known."""

import itertools
import random
import statistics

import pytest

import trainwright as tw
from coverage_scenarios import SCENARIOS, measure
from trainwright import testing
from trainwright_evidence import estimates
from trainwright_evidence.anova import variance_components
from trainwright_evidence.estimates import Sample, estimate_mean, estimate_rate, pseudo_values
from trainwright_evidence.ranges import possible_range
from trainwright_evidence.variance import analyse_variance


def on_one_task(episodes, worst=-10, best=10):
    return Sample(episodes, worst, best)


def without_item_error(values):
    return [[value, value] for value in values]


def test_a_rate_has_newcombes_published_interval_which_has_a_width_even_at_0_percent():
    assert estimate_rate([False] * 20).interval == pytest.approx((0, 0.2005), abs=1e-4)
    assert estimate_rate([True] * 81 + [False] * 182).interval == pytest.approx((0.2535, 0.3682), abs=1e-4)


def test_the_interval_of_a_mean_of_ones_and_zeros_is_clopper_and_pearsons():
    interval = estimate_mean([on_one_task(without_item_error([1] * 3 + [0] * 7), 0, 1)]).interval
    assert interval == pytest.approx((0.0667, 0.6525), abs=0.006)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_intervals_cover_the_true_mean_of_small_and_skewed_samples(scenario, monkeypatch):
    monkeypatch.setattr(estimates, "_DRAWS", 1000)
    coverage, width = measure(SCENARIOS[scenario], trials=300)
    assert coverage >= 0.93
    assert width < SCENARIOS[scenario].widest, "an interval that spans the whole range would also cover the mean"


def test_the_range_of_a_reward_reaches_from_no_submission_to_a_perfect_job():
    reward = tw.Engine().reward
    worst, best = possible_range([testing.record(0.5, attempts=3)], reward, "reward")
    assert (worst, best) == (-0.1, reward.apply(testing.record(1.0, seconds=0)).reward)


def test_tasks_have_equal_weight_however_many_episodes_they_have():
    assert estimate_mean([on_one_task([[1, 1]] * 2), on_one_task([[0, 0]] * 8)]).mean == 0.5


def test_there_is_no_overall_mean_if_a_task_has_no_values():
    assert estimate_mean([on_one_task([[1, 1]] * 2), on_one_task([])]).mean is None


def test_the_pseudo_values_of_a_score_are_the_scores_of_the_blocks():
    episode = testing.record(0.5)
    task = episode.task.model_copy(update={"eval_items": 4})
    result = episode.result.model_copy(update={"scores": (1, 0, 0, 0.5)})
    episode = episode.model_copy(update={"task": task, "result": result})
    assert pseudo_values(episode, tw.Engine().reward, "post") == pytest.approx([1, 0, 0, 0.5])


def test_variance_components_are_unbiased():
    rng = random.Random(0)
    true_variances = {(0,): 4.0, (1,): 1.0, (0, 1): 2.0, (0, 2): 3.0, (0, 1, 2): 1.0}

    def random_table():
        draws, table = {}, {}
        for cell in itertools.product(range(5), range(4), range(3)):
            table[cell] = 0.0
            for effect, variance in true_variances.items():
                # Cells that have the same levels of an effect's factors share that effect's draw.
                levels = tuple(cell[factor] for factor in effect)
                table[cell] += draws.setdefault((effect, levels), rng.gauss(0, variance**0.5))
        return table

    components = [variance_components(random_table()) for _ in range(300)]
    for effect in components[0]:
        mean = statistics.fmean(estimate[effect] for estimate in components)
        assert mean == pytest.approx(true_variances.get(tuple(sorted(effect)), 0), abs=0.15, rel=0.15)


@pytest.mark.parametrize(
    "job_effect, seed_effect, noise_sd, largest_source, verdict",
    [(1, 0, 0.1, "job", "signal"), (0, 0, 1, "training_seed", "noise"), (0.3, 3, 0.03, "training_seed", "signal")],
)
def test_a_seed_effect_is_noise_only_if_it_differs_between_jobs(
    job_effect, seed_effect, noise_sd, largest_source, verdict
):
    rng = random.Random(0)

    def same_value_in_every_block(job, seed):
        return [job_effect * job + seed_effect * seed + rng.gauss(0, noise_sd)] * 4

    analysis = analyse_variance([[same_value_in_every_block(job, seed) for seed in range(4)] for job in range(6)])
    assert max(analysis.share, key=analysis.share.get) == largest_source
    assert analysis.verdict == verdict
    assert analysis.variance["eval_sampling"] == 0


def test_two_jobs_and_two_seeds_are_too_few_to_show_a_signal():
    assert analyse_variance([[[0, 0], [0, 0]], [[1, 1], [1, 1]]]).verdict == "unclear"
