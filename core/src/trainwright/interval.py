"""The uncertainty of a score, and of a difference between two on the same items."""

import math
from collections.abc import Sequence

_Z_95 = 1.959963984540054


def paired_interval(after: Sequence[float], before: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of `after - before`, for scores from 0 to 1.

    This is Agresti and Min's (2005) adjusted Wald interval: half an observation is added at +1 and
    at -1, and a whole one at 0. A plain interval has no width when no item changes.
    """
    differences = [a - b for a, b in zip(after, before, strict=True)]
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(difference**2 for difference in differences) + 1) / count - centre**2
    half = _Z_95 * math.sqrt(variance / count)
    return max(-1.0, centre - half), min(1.0, centre + half)


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of scores from 0 to 1. It has a width even where they are all the same."""
    mean, weight = sum(scores) / len(scores), _Z_95**2 / len(scores)
    half = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    low, high = ((mean + weight / 2 + side * half) / (1 + weight) for side in (-1, 1))
    return max(0.0, low), min(1.0, high)
