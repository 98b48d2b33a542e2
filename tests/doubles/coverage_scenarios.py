"""Simulated agents whose true mean reward is known, for measuring how often an interval holds that mean."""

import random
import statistics
from typing import NamedTuple

from trainwright_evidence.estimates import Sample, estimate_mean, paired_sample

WORST, USUAL, BEST = -0.1, 0.8, 1.0
BLOCKS = 16


class Scenario(NamedTuple):
    """Each task has an agent that fails at the task's rate. With `other_rate`, a second agent is compared with it."""

    episodes: int
    failure_rates: tuple[float, ...]
    widest: float
    """The mean width that the interval must stay under."""
    item_error: float = 0.0
    other_rate: float | None = None

    @property
    def truth(self):
        rate = statistics.fmean(self.failure_rates)
        return (
            (self.other_rate - rate) * (WORST - USUAL)
            if self.other_rate is not None
            else USUAL + rate * (WORST - USUAL)
        )

    def draw(self, rng):
        """Return a sample of each task."""
        samples = []
        for rate in self.failure_rates:
            items = [rng.gauss(0, self.item_error * BLOCKS**0.5) for _ in range(BLOCKS)]
            first = [episode(rng, rate, items) for _ in range(self.episodes)]
            if self.other_rate is None:
                samples.append(Sample(first, WORST, BEST))
            else:
                samples.append(
                    paired_sample([(one, episode(rng, self.other_rate, items)) for one in first], WORST, BEST)
                )
        return samples


def episode(rng, failure_rate, items):
    if rng.random() < failure_rate:
        return [WORST] * BLOCKS
    reward = rng.gauss(USUAL, 0.03)
    return [reward + item for item in items]


SCENARIOS = {
    "16 episodes, none fails": Scenario(16, (0.0,), 0.3),
    "16 episodes, 5% fail": Scenario(16, (0.05,), 0.4),
    "16 episodes, 15% fail": Scenario(16, (0.15,), 0.5),
    "4 episodes, 30% fail": Scenario(4, (0.3,), 0.9),
    "64 episodes, 2% fail": Scenario(64, (0.02,), 0.15),
    "64 episodes, few items": Scenario(64, (0.0,), 0.35, item_error=0.06),
    "4 tasks of 8 episodes, 20% fail on one": Scenario(8, (0.2, 0, 0, 0), 0.3),
    "16 pairs, 10% fail under one agent": Scenario(16, (0.0,), 0.7, other_rate=0.1),
    "48 pairs, 5% fail under both": Scenario(48, (0.05,), 0.3, other_rate=0.05),
}


def measure(scenario, trials, interval=lambda samples: estimate_mean(samples).interval):
    """Return how often the interval holds the true mean, and its mean width."""
    rng = random.Random(0)
    intervals = [interval(scenario.draw(rng)) for _ in range(trials)]
    coverage = statistics.fmean(low <= scenario.truth <= high for low, high in intervals)
    return coverage, statistics.fmean(high - low for low, high in intervals)
