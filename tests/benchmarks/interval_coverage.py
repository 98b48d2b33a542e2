"""Measures the coverage and the width of the intervals of `evaluate` and `compare`, beside those of a t interval.

Usage: python tests/benchmarks/interval_coverage.py. It needs `pip install scipy`.
"""

import statistics
import sys
from pathlib import Path

from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1] / "doubles"))

from coverage_scenarios import SCENARIOS, measure

TRIALS = 400


def t_interval(samples):
    """Return the usual interval, from the same two sources of error, with Welch's degrees of freedom."""
    by_episode = [[statistics.fmean(values) for values in sample.episodes] for sample in samples]
    by_block = [[statistics.fmean(block) for block in zip(*sample.episodes, strict=True)] for sample in samples]
    terms = [
        (statistics.variance(means) / len(means) / len(samples) ** 2, len(means) - 1) for means in by_episode + by_block
    ]
    variance = sum(part for part, _ in terms)
    degrees = variance**2 / sum(part**2 / count for part, count in terms) if variance else 1
    mean, half_width = statistics.fmean(map(statistics.fmean, by_episode)), stats.t.ppf(0.975, degrees) * variance**0.5
    return mean - half_width, mean + half_width


if __name__ == "__main__":
    for name, scenario in SCENARIOS.items():
        ours, usual = measure(scenario, TRIALS), measure(scenario, TRIALS, t_interval)
        print(f"| {name} | {ours[0]:.1%} | {ours[1]:.2f} | {usual[0]:.1%} | {usual[1]:.2f} |", flush=True)
