"""Turns conversations into token sequences to train on."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trainwright import Turn
from trainwright_torch.choices import TokenChoices


@dataclass
class Sample:
    """One contiguous token sequence to train on."""

    advantage: float
    tokens: tuple[int, ...] = ()
    sampled_positions: list[int] = field(default_factory=list)
    """The indices in `tokens` of the tokens that the policy sampled. Only these tokens carry loss."""
    logprobs: list[float] = field(default_factory=list)
    """The log-probability that each sampled token had when it was sampled."""
    reference_logprobs: list[float] = field(default_factory=list)
    """The log-probability of each sampled token under the reference model of a KL penalty."""
    choices: TokenChoices | None = None
    """The replies to which sampling was restricted, if the sample is one such reply."""


def samples_from_turns(turns: Iterable[Turn], advantage: float) -> list[Sample]:
    """Join a conversation's turns into samples.

    There is normally one sample. A turn whose prompt does not extend the tokens so far starts a new sample.
    """
    samples: list[Sample] = []
    for turn in turns:
        if not samples or not _starts_with(turn.prompt_ids, samples[-1].tokens):
            samples.append(Sample(advantage))
        sample = samples[-1]
        sample.tokens = turn.prompt_ids + turn.sampled_ids
        sample.sampled_positions.extend(range(len(turn.prompt_ids), len(sample.tokens)))
        sample.logprobs.extend(turn.logprobs)
    return samples


def _starts_with(tokens: tuple[int, ...], prefix: tuple[int, ...]) -> bool:
    return tokens[: len(prefix)] == prefix


def samples_from_group(group: Sequence[tuple[Sequence[Turn], float]]) -> list[Sample]:
    """Convert a group's (turns, reward) pairs into samples whose advantage is the reward minus the group's mean.

    Advantages are not divided by the group's standard deviation. That would scale noise between nearly equal rewards
    up to the size of a real difference.
    """
    if not group:
        return []
    mean_reward = statistics.fmean(reward for _, reward in group)
    samples = []
    for turns, reward in group:
        samples += samples_from_turns(turns, reward - mean_reward)
    return samples
