"""Means with 95% intervals that cover both the variation between episodes and the sampling of evaluation items.

**Episodes.** A small sample often contains no failure, although the agent does fail. The interval is therefore that of
Gaffke (2005), which for rates is Clopper and Pearson's: the episodes get random weights, together with one further
episode that has the worst possible value for the lower limit, or the best for the upper limit.

**Items.** All episodes of a task are scored on the same items, so more episodes do not reduce the error that the items
cause. A jackknife estimates that error: each block of items is left out in turn, and the rewards are computed again.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from trainwright import Episode, Reward, wilson_interval

_DRAWS = 20_000
_MAX_BLOCKS = 32

Metric = Literal["reward", "post", "uplift"]
"""An attribute of an episode whose mean is estimated."""
METRICS: tuple[Metric, ...] = get_args(Metric)

PseudoValues = Sequence[float]
"""One episode's metric, as a jackknife pseudo-value for each block of items. Their mean is the metric itself."""


class Sample(NamedTuple):
    """One metric on one task."""

    episodes: Sequence[PseudoValues]
    """The pseudo-values of those episodes that have the metric."""
    worst: float
    best: float
    """The range of the values that an episode outside the sample could have."""


TaskSample = dict[Metric, Sample]


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval. Either is None if there are too few episodes to compute it."""

    mean: float | None
    interval: tuple[float, float] | None
    episodes: int


@dataclass(frozen=True)
class Means:
    """The estimated mean of each metric."""

    reward: Estimate
    post: Estimate
    uplift: Estimate


def pseudo_values(episode: Episode, reward: Reward, metric: Metric) -> PseudoValues | None:
    """Return the pseudo-values of an episode's metric under `reward`, or None if the episode lacks that metric."""
    on_all_items = getattr(reward.apply(episode), metric)
    if on_all_items is None:
        return None
    blocks = min(_MAX_BLOCKS, episode.task.eval_items)
    reduced_episodes = (reward.apply(_without_block(episode, block, blocks)) for block in range(blocks))
    leave_one_out = [getattr(reduced, metric) or 0.0 for reduced in reduced_episodes]
    centre = statistics.fmean(leave_one_out)
    return [on_all_items - (blocks - 1) * (value - centre) for value in leave_one_out]


def _without_block(episode: Episode, block: int, blocks: int) -> Episode:
    """Return a copy of an episode whose result and baselines lack the scores of one block of items."""

    def remaining(scores: Sequence[float]) -> tuple[float, ...]:
        return tuple(score for index, score in enumerate(scores) if index % blocks != block)

    result = episode.result
    if result and result.scores:
        result = result.model_copy(update={"scores": remaining(result.scores)})
    baselines = [baseline.model_copy(update={"scores": remaining(baseline.scores)}) for baseline in episode.baselines]
    return episode.model_copy(update={"result": result, "baselines": tuple(baselines)})


def paired_sample(pairs: Sequence[tuple[PseudoValues, PseudoValues]], worst: float, best: float) -> Sample:
    """Return the second of each pair minus the first. `worst` and `best` are the range of a single episode."""
    differences = [[b - a for a, b in zip(first, second, strict=True)] for first, second in pairs]
    firsts, seconds = ([statistics.fmean(pair[side]) for pair in pairs] or [0.0] for side in (0, 1))
    # In a pair outside the sample, one agent may do something that it has not been seen to do. Both at once is rarer.
    lowest = min(worst - max(firsts), min(seconds) - best)
    highest = max(best - min(firsts), max(seconds) - worst)
    return Sample(differences, lowest, highest)


def estimate_means(samples: Sequence[TaskSample]) -> Means:
    """Estimate the mean of each metric over these tasks."""
    return Means(**{metric: estimate_mean([sample[metric] for sample in samples]) for metric in METRICS})


def estimate_mean(tasks: Sequence[Sample]) -> Estimate:
    """Estimate a metric's mean over these tasks, which all have equal weight."""
    episodes = sum(len(task.episodes) for task in tasks)
    if not tasks or not all(task.episodes for task in tasks):
        return Estimate(None, None, episodes)
    mean = statistics.fmean(statistics.fmean(map(statistics.fmean, task.episodes)) for task in tasks)
    if any(len(task.episodes) < 2 for task in tasks):
        return Estimate(mean, None, episodes)
    return Estimate(mean, _interval(tasks), episodes)


def _interval(tasks: Sequence[Sample]) -> tuple[float, float]:
    import numpy as np  # Every command loads every plugin, and few need this import.

    rng = np.random.default_rng(0)  # The same episodes always give the same interval.
    limits, ranges = np.zeros((2, _DRAWS)), np.zeros(2)
    for task in tasks:
        table = np.array(task.episodes)
        values, blocks = table.mean(1), table.mean(0)
        extremes = np.array([min(task.worst, values.min()), max(task.best, values.max())])
        # The tasks share the one further episode, since a whole one for each would widen the interval for nothing.
        weights = rng.dirichlet([1.0] * len(values) + [1 / len(tasks)], _DRAWS)
        limits += weights[:, :-1] @ values + extremes[:, None] * weights[:, -1]
        limits += rng.standard_t(len(blocks) - 1, _DRAWS) * blocks.std(ddof=1) / len(blocks) ** 0.5
        ranges += extremes
    low, high = np.clip([np.quantile(limits[0], 0.025), np.quantile(limits[1], 0.975)], *ranges) / len(tasks)
    return float(low), float(high)


def estimate_rate(outcomes: Sequence[bool]) -> Estimate:
    """Return the share of outcomes that are true, with its Wilson interval."""
    if not outcomes:
        return Estimate(None, None, 0)
    return Estimate(statistics.fmean(outcomes), wilson_interval(outcomes), len(outcomes))
