"""Tests the statistics on synthetic data whose true values are known."""

import itertools
import random
import statistics

import pytest

import trainwright as tw
from trainwright import testing
from trainwright_evidence.anova import variance_components
from trainwright_evidence.estimates import estimate_mean, estimate_rate, pseudo_values, t_critical_value
from trainwright_evidence.variance import analyse_variance


@pytest.mark.parametrize(
    "degrees_of_freedom, published", [(1, 12.706), (4.9, 2.776), (5, 2.571), (10, 2.228), (31, 2.040), (1e6, 1.960)]
)
def test_critical_values_match_published_tables_with_the_degrees_rounded_down(degrees_of_freedom, published):
    assert t_critical_value(degrees_of_freedom) == pytest.approx(published, abs=0.0005)


def test_a_rate_has_a_wilson_interval_which_has_a_width_even_at_100_percent():
    assert estimate_rate([True] * 10).interval == pytest.approx((0.7225, 1), abs=1e-4)
    assert estimate_rate([True] * 3 + [False] * 7).interval == pytest.approx((0.1078, 0.6032), abs=1e-4)


@pytest.mark.parametrize("episodes, episode_sd, item_sd", [(4, 1, 0), (40, 0.05, 1), (12, 0.3, 1)])
def test_intervals_cover_the_true_mean_whether_episodes_or_items_cause_the_error(episodes, episode_sd, item_sd):
    rng = random.Random(0)
    trials, covered = 3000, 0
    for _ in range(trials):
        item_effects = [rng.gauss(0, item_sd) for _ in range(16)]
        episode_effects = [rng.gauss(0, episode_sd) for _ in range(episodes)]
        task = [[episode + item for item in item_effects] for episode in episode_effects]
        low, high = estimate_mean([task]).interval
        covered += low < 0 < high
    assert 0.935 < covered / trials < 0.975


def test_tasks_have_equal_weight_however_many_episodes_they_have():
    assert estimate_mean([[[1, 1]] * 2, [[0, 0]] * 8]).mean == 0.5


def test_there_is_no_overall_mean_if_a_task_has_no_values():
    assert estimate_mean([[[1, 1]] * 2, []]).mean is None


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

    estimates = [variance_components(random_table()) for _ in range(300)]
    for effect in estimates[0]:
        mean = statistics.fmean(estimate[effect] for estimate in estimates)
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
