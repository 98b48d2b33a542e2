"""One update of the agent from the rewards of its episodes."""

import math
import statistics
from collections.abc import Sequence

import torch

from trainwright import Turn
from trainwright_torch.config import OuterConfig
from trainwright_torch.grpo import add_reference_logprobs, grpo_step, supervised_step
from trainwright_torch.learner import Learner
from trainwright_torch.samples import Sample, samples_from_group, samples_from_turns

_MAX_GRAD_NORM = 1.0
_MOST_HALVINGS = 10

RewardedGroup = Sequence[tuple[Sequence[Turn], float]]
"""The turns and the reward of each episode of one group."""


def update_agent(
    learner: Learner, optimizer: torch.optim.Optimizer, groups: Sequence[RewardedGroup], config: OuterConfig
) -> dict[str, float]:
    """Train on the groups, shrink the update if it has changed the agent too much, and return the metrics.

    Raises DivergenceError if the loss or the gradient is not finite.
    """
    episodes = [turns for group in groups for turns, _ in group]
    # Paying for surprise keeps several jobs in play until one is clearly better. On average, surprise is the entropy.
    with_bonus = [
        [(turns, reward + config.entropy_bonus * _surprise(turns)) for turns, reward in group] for group in groups
    ]
    before = [parameter.detach().clone() for parameter in learner.trainable_parameters()]
    if config.method == "grpo":
        samples = [sample for group in with_bonus for sample in samples_from_group(group)]
        metrics = grpo_step(learner, optimizer, samples, config.temperature, _MAX_GRAD_NORM)
    else:
        samples = [sample for group in with_bonus for sample in _samples_of_best(group)]
        metrics = supervised_step(learner, optimizer, samples, _MAX_GRAD_NORM) | {"samples_trained": len(samples)}
    if config.max_kl:
        metrics |= _limit_update(learner, before, episodes, config)
    return {**metrics, "entropy": statistics.fmean(map(_surprise, episodes))}


def _surprise(turns: Sequence[Turn]) -> float:
    """Return minus the log-probability with which an episode's replies were sampled."""
    return -math.fsum(logprob for turn in turns for logprob in turn.logprobs)


def _samples_of_best(group: RewardedGroup) -> list[Sample]:
    """Return the samples of the episodes with the highest reward, or none if all the rewards are equal."""
    rewards = [reward for _, reward in group]
    if len(set(rewards)) < 2:
        return []
    best = [turns for turns, reward in group if reward == max(rewards)]
    return [sample for turns in best for sample in samples_from_turns(turns, advantage=1.0)]


def _limit_update(
    learner: Learner, before: Sequence[torch.Tensor], episodes: Sequence[Sequence[Turn]], config: OuterConfig
) -> dict[str, float]:
    """Halve the update until its KL divergence is at most `max_kl`, and undo it if that does not help."""
    samples = [sample for turns in episodes for sample in samples_from_turns(turns, advantage=0.0)]
    for halvings in range(_MOST_HALVINGS):
        if (kl := _total_kl(learner, samples, config.temperature) / len(episodes)) <= config.max_kl:
            return {"kl": kl, "update_kept": 0.5**halvings}
        for parameter, earlier in zip(learner.trainable_parameters(), before, strict=True):
            parameter.data.lerp_(earlier, 0.5)
    for parameter, earlier in zip(learner.trainable_parameters(), before, strict=True):
        parameter.data.copy_(earlier)
    return {"kl": 0.0, "update_kept": 0.0}


def _total_kl(learner: Learner, samples: Sequence[Sample], temperature: float) -> float:
    """Estimate the KL divergence of the current weights from those that produced the samples, summed over samples."""
    if not samples:
        return 0.0
    add_reference_logprobs(learner, samples, temperature)
    now = torch.tensor([logprob for sample in samples for logprob in sample.reference_logprobs])
    log_ratios = now - torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    return float((log_ratios.exp() - log_ratios - 1).sum())
