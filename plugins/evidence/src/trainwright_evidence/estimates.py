"""Means with 95% intervals that cover both the variation between episodes and the sampling of evaluation items.

All episodes of a task are scored on the same items, so more episodes do not reduce the error that the items cause. A
jackknife estimates that error: each block of items is left out in turn, and the rewards are computed again.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from trainwright import Episode, Reward, wilson_interval

_MAX_BLOCKS = 32

Metric = Literal["reward", "post", "uplift"]
"""An attribute of an episode whose mean is estimated."""
METRICS: tuple[Metric, ...] = get_args(Metric)

PseudoValues = Sequence[float]
"""One episode's metric, as a jackknife pseudo-value for each block of items. Their mean is the metric itself."""

TaskSample = dict[Metric, list[PseudoValues]]
"""For each metric, the pseudo-values of those episodes of one task that have the metric."""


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


@dataclass(frozen=True)
class _ErrorTerm:
    """One source's contribution to the variance of a mean."""

    variance: float
    degrees_of_freedom: int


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


def estimate_means(samples: Sequence[TaskSample]) -> Means:
    """Estimate the mean of each metric over these tasks."""
    return Means(**{metric: estimate_mean([sample[metric] for sample in samples]) for metric in METRICS})


def estimate_mean(tasks: Sequence[Sequence[PseudoValues]]) -> Estimate:
    """Estimate a metric's mean from the pseudo-values of each episode of each task. All tasks have equal weight."""
    episodes = sum(len(task) for task in tasks)
    if not tasks or not all(tasks):
        return Estimate(None, None, episodes)
    episode_means = [[statistics.fmean(values) for values in task] for task in tasks]
    mean = statistics.fmean(statistics.fmean(means) for means in episode_means)
    if any(len(task) < 2 for task in tasks):
        return Estimate(mean, None, episodes)
    block_means = [[statistics.fmean(block) for block in zip(*task, strict=True)] for task in tasks]
    terms = [
        _ErrorTerm(statistics.variance(means) / len(means) / len(tasks) ** 2, len(means) - 1)
        for means in (*episode_means, *block_means)
    ]
    half_width = _half_width(terms)
    return Estimate(mean, (mean - half_width, mean + half_width), episodes)


def _half_width(terms: Sequence[_ErrorTerm]) -> float:
    """Return the half-width of a 95% t interval, with the Welch-Satterthwaite degrees of freedom."""
    variance = sum(term.variance for term in terms)
    denominator = sum(term.variance**2 / term.degrees_of_freedom for term in terms)
    if not denominator:
        return 0.0
    return t_critical_value(variance**2 / denominator) * math.sqrt(variance)


def estimate_rate(outcomes: Sequence[bool]) -> Estimate:
    """Return the share of outcomes that are true, with its Wilson interval."""
    if not outcomes:
        return Estimate(None, None, 0)
    return Estimate(statistics.fmean(outcomes), wilson_interval(outcomes), len(outcomes))


def t_critical_value(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t. The degrees of freedom are rounded down, which widens an interval."""
    # Every command loads every plugin, so scipy is imported only here. This is the function behind scipy.stats.t.ppf,
    # and it is much quicker to import.
    from scipy.special import stdtrit

    # The tolerance keeps a rounding error from turning 5 degrees of freedom into 4.
    rounded_down = max(1, math.floor(degrees_of_freedom + 1e-9))
    return float(stdtrit(rounded_down, 0.975))
