"""Confidence intervals for a mean score, and for the difference between two scores on the same items."""

import math
from collections.abc import Sequence

_Z_95 = 1.959963984540054
_FEW_ITEMS = 64


def paired_interval(after: Sequence[float], before: Sequence[float]) -> tuple[float, float]:
    """Return a 95% interval for the mean of `after - before`, where each score is from 0 to 1.

    On its own, `adjusted_wald_interval` holds the truth as little as 87% of the time if changes are rare, and 92% if
    there are few items. It is widened in those two cases, by amounts that were found by summing over all samples.
    """
    centre, half_width, changes = _adjusted_wald(after, before)
    count = len(after) + 2
    half_width = max(half_width, min(3 + changes / 2, 7) / count)
    if len(after) < _FEW_ITEMS:
        half_width += 0.5 / count
    return max(-1.0, centre - half_width), min(1.0, centre + half_width)


def adjusted_wald_interval(after: Sequence[float], before: Sequence[float]) -> tuple[float, float]:
    """Return the interval of Agresti and Min (2005), which adds half an observation at +1, half at -1 and one at 0.

    Episodes of release 0.1.0 were reported and rewarded with this interval, so they keep it.
    """
    centre, half_width, _ = _adjusted_wald(after, before)
    return max(-1.0, centre - half_width), min(1.0, centre + half_width)


def _adjusted_wald(after: Sequence[float], before: Sequence[float]) -> tuple[float, float, float]:
    """Return the centre, the half-width, and the sum of the squared differences."""
    differences = [a - b for a, b in zip(after, before, strict=True)]
    count, changes = len(differences) + 2, sum(difference**2 for difference in differences)
    centre = sum(differences) / count
    return centre, _Z_95 * math.sqrt(((changes + 1) / count - centre**2) / count), changes


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return a 95% Wilson interval for the mean of scores from 0 to 1. It has a width even if all are equal.

    It has the continuity correction, without which it would hold a rare event's rate as little as 84% of the time.
    """
    mean, correction = sum(scores) / len(scores), 0.5 / len(scores)
    weight = _Z_95**2 / len(scores)

    def limit(rate: float, sign: int) -> float:
        return (rate + weight / 2 + sign * math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)) / (1 + weight)

    low = limit(mean - correction, -1) if mean > correction else 0.0
    high = limit(mean + correction, 1) if mean < 1 - correction else 1.0
    return low, high
