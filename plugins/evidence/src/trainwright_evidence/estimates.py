"""Means with 95% intervals that cover both the luck of the episodes and the choice of the evaluation's items.

All episodes of a task are scored on the same items, so more episodes do not shrink the items' share of the error.
That share is found by a jackknife: each block of items is left out in turn, and the rewards are worked out again.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainwright.episodes.reward import Reward
from trainwright.interval import wilson_interval
from trainwright.records.episode import Episode

_BLOCKS = 32
_Z = statistics.NormalDist().inv_cdf(0.975)
_EXACT_T = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}

Values = Sequence[float]
"""One episode's figure, as a pseudo-value for each block of items. Their mean is the figure."""


def pseudo_values(episode: Episode, reward: Reward, measure: Callable[[Episode], float | None]) -> Values | None:
    if (whole := measure(episode)) is None:
        return None
    blocks = min(_BLOCKS, episode.task.eval_items)
    partial = [measure(reward.apply(_without(episode, block, blocks))) or 0.0 for block in range(blocks)]
    centre = statistics.fmean(partial)
    return [whole - (blocks - 1) * (value - centre) for value in partial]


def _without(episode: Episode, block: int, blocks: int) -> Episode:
    def rest(record: Any) -> Any:
        kept = tuple(score for index, score in enumerate(record.scores) if index % blocks != block)
        return record.model_copy(update={"scores": kept})

    result = rest(episode.result) if episode.result and episode.result.scores else episode.result
    return episode.model_copy(update={"result": result, "baselines": tuple(map(rest, episode.baselines))})


@dataclass(frozen=True)
class _Error:
    variance: float
    freedom: int


def estimate(tasks: Sequence[Sequence[Values]]) -> dict[str, Any]:
    """The mean over tasks, which count the same. Each has the values of its episodes."""
    count = sum(map(len, tasks))
    if not tasks or not all(tasks):
        return {"mean": None, "interval": None, "episodes": count}
    by_episode = [[statistics.fmean(values) for values in task] for task in tasks]
    mean = statistics.fmean(map(statistics.fmean, by_episode))
    if min(map(len, tasks)) < 2:
        return {"mean": mean, "interval": None, "episodes": count}
    by_block = [[statistics.fmean(column) for column in zip(*task, strict=True)] for task in tasks]
    errors = [
        _Error(statistics.variance(means) / len(means) / len(tasks) ** 2, len(means) - 1)
        for means in (*by_episode, *by_block)
    ]
    variance = sum(error.variance for error in errors)
    # Welch and Satterthwaite's degrees of freedom.
    spread = sum(error.variance**2 / error.freedom for error in errors)
    half = student(variance**2 / spread) * math.sqrt(variance) if spread else 0.0
    return {"mean": mean, "interval": (mean - half, mean + half), "episodes": count}


def share(outcomes: Sequence[bool]) -> dict[str, Any]:
    if not outcomes:
        return {"mean": None, "interval": None, "episodes": 0}
    return {"mean": statistics.fmean(outcomes), "interval": wilson_interval(outcomes), "episodes": len(outcomes)}


def student(freedom: float) -> float:
    """The 97.5% point of Student's t, for the whole number of degrees at or below these, by Fisher's series."""
    whole = max(1, int(freedom + 1e-9))
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _EXACT_T.get(whole) or float(sum(term / whole**power for power, term in enumerate(terms)))
