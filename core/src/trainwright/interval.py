"""Confidence intervals for a mean score, and for the difference between two scores on the same items."""

import math
from collections.abc import Sequence

_Z_95 = 1.959963984540054


def paired_interval(after: Sequence[float], before: Sequence[float]) -> tuple[float, float]:
    """Return a 95% interval for the mean of `after - before`, where each score is from 0 to 1.

    This is the adjusted Wald interval of Agresti and Min (2005), which adds half an observation at +1, half at -1 and
    a whole one at 0. The unadjusted interval would have no width when no item's score changes.
    """
    differences = [a - b for a, b in zip(after, before, strict=True)]
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(difference**2 for difference in differences) + 1) / count - centre**2
    half_width = _Z_95 * math.sqrt(variance / count)
    return max(-1.0, centre - half_width), min(1.0, centre + half_width)


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return the 95% Wilson interval for the mean of scores from 0 to 1. It has a width even if all are equal."""
    mean = sum(scores) / len(scores)
    weight = _Z_95**2 / len(scores)
    half_width = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    low = (mean + weight / 2 - half_width) / (1 + weight)
    high = (mean + weight / 2 + half_width) / (1 + weight)
    return max(0.0, low), min(1.0, high)
