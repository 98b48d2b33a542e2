"""Recognises a training run that has collapsed, from the rewards of its steps."""

import statistics
from collections.abc import Sequence

WINDOW = 5
"""The number of steps whose rewards are averaged, because a single step's reward depends on its items."""
_LOWEST_PEAK = 0.2
_SHARE_KEPT = 0.25


def describe_collapse(rewards: Sequence[float]) -> str | None:
    """Return how the reward fell, if its latest mean is under a quarter of an earlier mean. Otherwise return None."""
    if len(rewards) < 2 * WINDOW:
        return None
    latest = statistics.fmean(rewards[-WINDOW:])
    starts = range(0, len(rewards) - 2 * WINDOW + 1, WINDOW)
    peak = max(statistics.fmean(rewards[start : start + WINDOW]) for start in starts)
    if peak >= _LOWEST_PEAK and latest < _SHARE_KEPT * peak:
        return f"its reward fell from {peak:.2f} to {latest:.2f}"
    return None
