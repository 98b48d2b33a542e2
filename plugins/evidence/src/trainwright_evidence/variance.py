"""Splits a reward's variance by source, and tests whether the ranking of jobs within a group is more than chance."""

import itertools
import random
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from trainwright_evidence.anova import Cell, Effect, variance_components
from trainwright_evidence.estimates import PseudoValues

_JOB, _SEED, _ITEMS = range(3)
"""The factors of the analysis of variance."""

_PERMUTATIONS = 9999
_MIN_RELIABILITY = 0.5
_SIGNIFICANCE_LEVEL = 0.05
_TOLERANCE = 1e-12

Verdict = Literal["signal", "noise", "unclear"]


@dataclass(frozen=True)
class VarianceAnalysis:
    """Where a reward's variance comes from. The sources are `job`, `training_seed` and `eval_sampling`."""

    variance: dict[str, float]
    share: dict[str, float | None]
    """Each source's share of the total variance, or None if the total is zero."""
    reliability: float
    """The job's share of the variance within a group."""
    same_order: float
    """How often two jobs rank in the same order under two training seeds."""
    p_value: float
    verdict: Verdict


def analyse_variance(rewards: Sequence[Sequence[PseudoValues]]) -> VarianceAnalysis:
    """Analyse the pseudo-values of the rewards, which are indexed by job and then by training seed."""
    components = _components_of_reward(rewards)

    def total(effects: Iterable[Effect]) -> float:
        estimate = sum(components[effect] for effect in effects)
        return estimate if estimate > _TOLERANCE else 0.0

    variance = {
        "job": total([frozenset([_JOB])]),
        "training_seed": total(effect for effect in components if _SEED in effect and _ITEMS not in effect),
        "eval_sampling": total(effect for effect in components if _ITEMS in effect),
    }
    total_variance = sum(variance.values())

    # A group shares its seed and its items, so only their interactions with the job can change its ranking.
    interactions_with_job = total(effect for effect in components if _JOB in effect and len(effect) > 1)
    within_group = variance["job"] + interactions_with_job
    reliability = variance["job"] / within_group if within_group else 0.0

    rewards_by_seed = [[statistics.fmean(values) for values in jobs] for jobs in zip(*rewards, strict=True)]
    p_value = _permutation_p_value(rewards_by_seed)
    return VarianceAnalysis(
        variance=variance,
        share={source: part / total_variance if total_variance else None for source, part in variance.items()},
        reliability=reliability,
        same_order=_same_order_rate(rewards_by_seed),
        p_value=p_value,
        verdict=_verdict(reliability, p_value),
    )


def _components_of_reward(rewards: Sequence[Sequence[PseudoValues]]) -> dict[Effect, float]:
    table: dict[Cell, float] = {}
    for job, by_seed in enumerate(rewards):
        for seed, values in enumerate(by_seed):
            for block, value in enumerate(values):
                table[job, seed, block] = value
    # A reward is the mean over all blocks of items, so an effect of the items is divided by the number of blocks.
    blocks = len(rewards[0][0])
    components = variance_components(table)
    return {effect: variance / blocks if _ITEMS in effect else variance for effect, variance in components.items()}


def _verdict(reliability: float, p_value: float) -> Verdict:
    if reliability < _MIN_RELIABILITY:
        return "noise"
    return "signal" if p_value < _SIGNIFICANCE_LEVEL else "unclear"


def _same_order_rate(rewards_by_seed: Sequence[Sequence[float]]) -> float:
    """Return how often two jobs rank in the same order under two seeds. A tie counts as one half."""
    agreements = []
    for first_seed, second_seed in itertools.combinations(rewards_by_seed, 2):
        for a, b in itertools.combinations(range(len(first_seed)), 2):
            product = (first_seed[a] - first_seed[b]) * (second_seed[a] - second_seed[b])
            agreements.append(0.5 if abs(product) < _TOLERANCE else float(product > 0))
    return statistics.fmean(agreements)


def _permutation_p_value(rewards_by_seed: Sequence[Sequence[float]]) -> float:
    """Return how often the jobs' total rewards differ this much when each seed's rewards are shuffled among them."""

    def spread(table: Sequence[Sequence[float]]) -> float:
        return sum(sum(job_rewards) ** 2 for job_rewards in zip(*table, strict=True))

    rng = random.Random(0)
    observed = spread(rewards_by_seed) - _TOLERANCE
    as_extreme = 0
    for _ in range(_PERMUTATIONS):
        shuffled = [rng.sample(rewards, len(rewards)) for rewards in rewards_by_seed]
        if spread(shuffled) >= observed:
            as_extreme += 1
    return (as_extreme + 1) / (_PERMUTATIONS + 1)
