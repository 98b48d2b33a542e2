"""The statistics, on made-up data whose truth is known."""

import itertools
import random
import statistics

import pytest

import trainwright as tw
from trainwright import testing
from trainwright.episodes.reward import configured_reward
from trainwright_evidence.anova import components
from trainwright_evidence.estimates import estimate, pseudo_values, share, student
from trainwright_evidence.variance import decompose


@pytest.mark.parametrize(
    "freedom, point", [(1, 12.706), (4.9, 2.776), (5, 2.571), (10, 2.228), (31, 2.040), (1e6, 1.960)]
)
def test_students_t_is_that_of_the_tables(freedom, point):
    assert student(freedom) == pytest.approx(point, abs=0.003)


def test_wilsons_interval_has_a_width_at_the_ends():
    assert share([True] * 10)["interval"] == pytest.approx((0.7225, 1), abs=1e-4)
    assert share([True] * 3 + [False] * 7)["interval"] == pytest.approx((0.1078, 0.6032), abs=1e-4)


@pytest.mark.parametrize("episodes, by_episode, by_item", [(4, 1, 0), (40, 0.05, 1), (12, 0.3, 1)])
def test_an_interval_holds_the_truth_whether_episodes_or_items_cause_the_error(episodes, by_episode, by_item):
    rng, held = random.Random(0), 0
    for _ in range(3000):
        items = [rng.gauss(0, by_item) for _ in range(16)]
        lucks = [rng.gauss(0, by_episode) for _ in range(episodes)]
        low, high = estimate([[[luck + item for item in items] for luck in lucks]])["interval"]
        held += low < 0 < high
    assert 0.935 < held / 3000 < 0.975


def test_tasks_count_the_same_and_one_without_a_figure_leaves_no_mean():
    assert estimate([[[1, 1]] * 2, [[0, 0]] * 8])["mean"] == 0.5
    assert estimate([[[1, 1]] * 2, []])["mean"] is None


def test_the_jackknife_of_a_score_gives_the_score_of_each_block():
    episode = testing.record(0.5)
    episode = episode.model_copy(update={"task": episode.task.model_copy(update={"eval_items": 4})})
    episode = episode.model_copy(update={"result": episode.result.model_copy(update={"scores": (1, 0, 0, 0.5)})})
    values = pseudo_values(episode, configured_reward(tw.Settings(), tw.Registry()), lambda e: e.post)
    assert values == pytest.approx([1, 0, 0, 0.5])


def test_variance_components_are_unbiased():
    rng, found = random.Random(0), []
    truth = {(0,): 4.0, (1,): 1.0, (0, 1): 2.0, (0, 2): 3.0, (0, 1, 2): 1.0}
    for _ in range(300):
        draws = {}
        table = {
            cell: sum(
                draws.setdefault((effect, *(cell[f] for f in effect)), rng.gauss(0, variance**0.5))
                for effect, variance in truth.items()
            )
            for cell in itertools.product(range(5), range(4), range(3))
        }
        found.append(components(table))
    for effect in found[0]:
        expected = truth.get(tuple(sorted(effect)), 0)
        assert statistics.fmean(one[effect] for one in found) == pytest.approx(expected, abs=0.15, rel=0.15)


@pytest.mark.parametrize(
    "job, seed, luck, largest, verdict",
    [(1, 0, 0.1, "job", "signal"), (0, 0, 1, "training_seed", "noise"), (0.3, 3, 0.03, "training_seed", "signal")],
)
def test_a_seed_that_a_whole_group_shares_is_no_noise_in_its_ranks(job, seed, luck, largest, verdict):
    rng = random.Random(0)
    lucks = [[rng.gauss(0, luck) for _ in range(4)] for _ in range(6)]
    found = decompose([[[job * j + seed * s + lucks[j][s]] * 4 for s in range(4)] for j in range(6)])
    assert (max(found["share"], key=found["share"].get), found["verdict"]) == (largest, verdict)
    assert found["variance"]["eval_sampling"] == 0


def test_two_jobs_and_two_seeds_cannot_show_a_signal():
    assert decompose([[[0, 0], [0, 0]], [[1, 1], [1, 1]]])["verdict"] == "unclear"
