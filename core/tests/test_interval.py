"""The exact coverage of the intervals of a score and of an uplift, summed over every possible sample."""

import itertools
import math
import random

import pytest

from trainwright import paired_interval, wilson_interval

RATES = [0, 0.002, 0.005, *(percent / 100 for percent in range(1, 51))]


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


@pytest.mark.parametrize("count", [2, 4, 8, 16, 32, 128])
def test_a_scores_interval_covers_every_rate(count):
    intervals = [wilson_interval([1] * ones + [0] * (count - ones)) for ones in range(count + 1)]
    for rate in RATES:
        chances = [math.comb(count, ones) * rate**ones * (1 - rate) ** (count - ones) for ones in range(count + 1)]
        assert sum(chance * holds(interval, rate) for chance, interval in zip(chances, intervals, strict=True)) >= 0.93


@pytest.mark.parametrize("count", [2, 4, 8, 16, 40, 64])
def test_an_uplifts_interval_covers_every_mix_of_gains_and_losses(count):
    samples = []
    for gains in range(count + 1):
        for losses in range(count + 1 - gains):
            after, before = [1] * gains + [0] * (count - gains), [0] * (count - losses) + [1] * losses
            ways = math.comb(count, gains) * math.comb(count - gains, losses)
            samples.append((gains, losses, ways, paired_interval(after, before)))
    for gain, loss in itertools.product([percent / 100 for percent in range(0, 101, 2)], [0, 0.01, 0.05, 0.2, 0.4]):
        if gain + loss <= 1:
            coverage = sum(
                ways * gain**gains * loss**losses * (1 - gain - loss) ** (count - gains - losses)
                for gains, losses, ways, interval in samples
                if holds(interval, gain - loss)
            )
            assert coverage >= 0.93, (gain, loss)


def test_both_intervals_cover_partial_scores_that_are_rarely_zero():
    rng, trials = random.Random(0), 2000
    samples = [[0.0 if rng.random() < 0.1 else 0.9 for _ in range(12)] for _ in range(trials)]
    assert sum(holds(wilson_interval(scores), 0.81) for scores in samples) >= 0.93 * trials
    assert sum(holds(paired_interval(scores, [0.85] * 12), -0.04) for scores in samples) >= 0.93 * trials
