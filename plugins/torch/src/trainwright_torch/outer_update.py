"""One update of the agent from the rewards of its episodes."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from trainwright import Turn
from trainwright_torch.choices import TokenChoices
from trainwright_torch.config import OuterConfig
from trainwright_torch.grpo import add_reference_logprobs, grpo_step, supervised_step
from trainwright_torch.learner import Learner
from trainwright_torch.samples import Sample, samples_from_group, samples_from_turns

_MAX_GRAD_NORM = 1.0
_MOST_HALVINGS = 10
_MOST_REWARDED_SURPRISE = 10.0
"""Surprise has no bound, so without this limit the entropy bonus would pay more for nonsense than any job earns."""


class RewardedEpisode(NamedTuple):
    """The agent's turns in one episode, and what came of them."""

    turns: Sequence[Turn]
    reward: float
    has_valid_job: bool


def update_agent(
    learner: Learner,
    optimizer: torch.optim.Optimizer,
    groups: Sequence[Sequence[RewardedEpisode]],
    config: OuterConfig,
    choices: TokenChoices | None = None,
) -> dict[str, float]:
    """Train on the groups, shrink the update if it has changed the agent too much, and return the metrics.

    `choices` are the replies to which sampling was restricted, if it was. Raises DivergenceError if the loss or the
    gradient is not finite.
    """
    episodes = [episode.turns for group in groups for episode in group]
    before = [parameter.detach().clone() for parameter in learner.trainable_parameters()]
    samples = [sample for group in groups for sample in _samples_to_train(group, config)]
    all_samples = [sample for turns in episodes for sample in samples_from_turns(turns, advantage=0.0)]
    for sample in (*samples, *all_samples):
        sample.choices = choices
    metrics = _train(learner, optimizer, samples, config)
    if config.max_kl:
        metrics |= _limit_update(learner, before, all_samples, len(episodes), config)
    return {**metrics, "entropy": statistics.fmean(map(_surprise, episodes))}


def _train(
    learner: Learner, optimizer: torch.optim.Optimizer, samples: Sequence[Sample], config: OuterConfig
) -> dict[str, float]:
    """Make the step's updates. Return the metrics of the first, which alone sees the weights that were sampled from."""
    (settings,) = optimizer.param_groups
    full_rate, metrics = settings["lr"], []
    for update in range(config.updates_per_step):
        # At a constant rate, the last update could leave the agent far from what the others had taught it.
        settings["lr"] = full_rate * (1 - update / config.updates_per_step)
        metrics.append(_update_once(learner, optimizer, samples, config))
    settings["lr"] = full_rate
    return metrics[0]


def _update_once(
    learner: Learner, optimizer: torch.optim.Optimizer, samples: Sequence[Sample], config: OuterConfig
) -> dict[str, float]:
    if config.method == "grpo":
        return grpo_step(learner, optimizer, samples, config.temperature, _MAX_GRAD_NORM)
    return supervised_step(learner, optimizer, samples, _MAX_GRAD_NORM) | {"samples_trained": len(samples)}


def _reward_with_bonus(episode: RewardedEpisode, config: OuterConfig) -> float:
    """Paying for surprise keeps several jobs in play until one is clearly better. Its mean is the entropy."""
    if not episode.has_valid_job:
        return episode.reward
    return episode.reward + config.entropy_bonus * min(_surprise(episode.turns), _MOST_REWARDED_SURPRISE)


def _surprise(turns: Sequence[Turn]) -> float:
    """Return minus the log-probability with which an episode's replies were sampled."""
    return -math.fsum(logprob for turn in turns for logprob in turn.logprobs)


def _samples_to_train(group: Sequence[RewardedEpisode], config: OuterConfig) -> list[Sample]:
    """Return the samples of the whole group for GRPO, and otherwise those of its best episode with a valid job."""
    if config.method == "grpo":
        return samples_from_group([(episode.turns, _reward_with_bonus(episode, config)) for episode in group])
    # A group whose episodes all agree counts too. Without it, the few tasks still in doubt would overwrite the rest.
    valid = [episode for episode in group if episode.has_valid_job]
    if not valid:
        return []
    best = max(valid, key=lambda episode: _reward_with_bonus(episode, config))
    return samples_from_turns(best.turns, advantage=1.0)


def _limit_update(
    learner: Learner, before: Sequence[torch.Tensor], samples: Sequence[Sample], episodes: int, config: OuterConfig
) -> dict[str, float]:
    """Halve the update until its KL divergence is at most `max_kl`, and undo it if that does not help."""
    for halvings in range(_MOST_HALVINGS):
        if (kl := _total_kl(learner, samples, config.temperature) / episodes) <= config.max_kl:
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
