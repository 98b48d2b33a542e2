"""The GRPO update, which trains both the small model on its rollouts and the agent on its episodes.

The supervised update is also here, because it differs only in its loss.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from trainwright import Turn
from trainwright_torch.choices import TokenChoices
from trainwright_torch.devices import release_freed_memory
from trainwright_torch.learner import Learner
from trainwright_torch.padded_batches import logits_at
from trainwright_torch.prefix_tree import PrefixTree
from trainwright_torch.sampler import DivergenceError, Sampler

CLIP_EPSILON = 0.2
"""PPO's clipping range: the importance ratio is clipped to 1 ± this value."""
_MIN_ADVANTAGE = 1e-9
"""Smaller advantages are only the rounding error of subtracting the mean from equal rewards."""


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


_SampleLoss = Callable[[Sample, torch.Tensor], torch.Tensor]
"""Takes a sample and the current log-probabilities of its sampled tokens, and returns the sum of their losses."""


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


def compute_logprobs(
    learner: Learner, samples: Sequence[Sample], temperature: float, sampler: Sampler | None = None
) -> list[torch.Tensor]:
    """Return the current log-probabilities of each sample's sampled tokens, from one pass through the model.

    Pass `sampler` only if it produced these samples with the current weights. The outputs that it saved then replace
    most of the forward pass.
    """
    if not learner.uses_prefix_tree:
        return _logprobs_from_padded_batch(learner, samples, temperature)
    tree = PrefixTree()
    predicting_nodes = []
    for sample in samples:
        path = tree.add(sample.tokens[:-1])  # The last token predicts nothing, so it needs no node.
        predicting_nodes += [path[position - 1] for position in sample.sampled_positions]

    # Logits are large, so they are computed only for nodes that predict a sampled token, and only once per node.
    unique_nodes, row_of_target = torch.tensor(predicting_nodes).unique(return_inverse=True)
    frozen_outputs = sampler.take_frozen_outputs(tree) if sampler else None
    hidden_states = learner.hidden_states(tree, 0, len(tree), frozen_outputs=frozen_outputs)
    logits = learner.logits(hidden_states[unique_nodes]) / temperature
    return _logprobs_of_sampled_tokens(samples, logits, row_of_target)


def _logprobs_from_padded_batch(learner: Learner, samples: Sequence[Sample], temperature: float) -> list[torch.Tensor]:
    predicting_positions = [[position - 1 for position in sample.sampled_positions] for sample in samples]
    logits = logits_at(learner.network, [sample.tokens[:-1] for sample in samples], predicting_positions)
    return _logprobs_of_sampled_tokens(samples, logits / temperature, torch.arange(len(logits)))


def _logprobs_of_sampled_tokens(
    samples: Sequence[Sample], logits: torch.Tensor, rows: torch.Tensor
) -> list[torch.Tensor]:
    """Return each sample's log-probabilities. `rows` holds the row of `logits` that predicts each sampled token."""
    replies = [[sample.tokens[position] for position in sample.sampled_positions] for sample in samples]
    targets = torch.tensor([token for reply in replies for token in reply])
    if any(sample.choices for sample in samples):
        # As in sampling, a token competes only with the others that lead to a choice.
        logits = logits[rows]
        is_barred = torch.zeros_like(logits, dtype=torch.bool)
        for sample, reply, barred in zip(samples, replies, is_barred.split(list(map(len, replies))), strict=True):
            if sample.choices:
                barred.fill_(True)
                for length in range(len(reply)):
                    barred[length, sample.choices.next_tokens(reply[:length])] = False
        logits, rows = logits.masked_fill(is_barred, -torch.inf), torch.arange(len(rows))
    return list(torch.log_softmax(logits, dim=-1)[rows, targets].split(list(map(len, replies))))


@torch.no_grad()
def add_reference_logprobs(learner: Learner, samples: Sequence[Sample], temperature: float) -> None:
    """Set each sample's `reference_logprobs` from the learner's current weights."""
    for batch in _passes(learner, samples):
        for sample, logprobs in zip(batch, compute_logprobs(learner, batch, temperature), strict=True):
            sample.reference_logprobs = logprobs.tolist()


def grpo_step(
    learner: Learner,
    optimizer: torch.optim.Optimizer,
    samples: Sequence[Sample],
    temperature: float,
    max_grad_norm: float,
    sampler: Sampler | None = None,
    kl_penalty: float = 0.0,
) -> dict[str, float]:
    """Make one update with PPO's clipped importance-sampling loss, and return its metrics.

    Samples with zero advantage are left out. If no sample remains, neither the weights nor the optimizer change.
    `temperature` must be the sampling temperature, and `sampler` is as for `compute_logprobs`.

    With a `kl_penalty`, every sample is trained on and needs its `reference_logprobs`. The metrics then include `kl`.

    The metrics are `loss`, `grad_norm`, `samples_trained` and `logprob_gap`. The gap is the largest difference between
    a token's log-probability in sampling and in training, which should be only rounding error.

    Raises DivergenceError if the loss or the gradient is not finite.
    """
    trained_samples = [sample for sample in samples if kl_penalty or abs(sample.advantage) > _MIN_ADVANTAGE]
    logprob_gaps = [0.0]
    token_divergences: list[float] = []

    def clipped_loss(sample: Sample, logprobs: torch.Tensor) -> torch.Tensor:
        log_ratio = logprobs - logprobs.new_tensor(sample.logprobs)
        logprob_gaps.append(float(log_ratio.detach().abs().max()))
        ratio = log_ratio.exp()
        unclipped = ratio * sample.advantage
        clipped = ratio.clamp(1 - CLIP_EPSILON, 1 + CLIP_EPSILON) * sample.advantage
        losses = -torch.minimum(unclipped, clipped)
        if kl_penalty:
            # This estimate of the KL divergence is unbiased and never negative. It is the one in the GRPO paper.
            log_reference_ratio = logprobs.new_tensor(sample.reference_logprobs) - logprobs
            divergences = log_reference_ratio.exp() - log_reference_ratio - 1
            token_divergences.extend(divergences.tolist())
            losses = losses + kl_penalty * divergences
        return losses.sum()

    metrics = _update(learner, optimizer, trained_samples, clipped_loss, temperature, max_grad_norm, sampler)
    if token_divergences:
        metrics["kl"] = statistics.fmean(token_divergences)
    return {**metrics, "samples_trained": len(trained_samples), "logprob_gap": max(logprob_gaps)}


def supervised_step(
    learner: Learner, optimizer: torch.optim.Optimizer, samples: Sequence[Sample], max_grad_norm: float = 1.0
) -> dict[str, float]:
    """Make one update with the cross-entropy loss on the sampled tokens, and return `loss` and `grad_norm`.

    Raises DivergenceError if the loss or the gradient is not finite.
    """

    def cross_entropy(sample: Sample, logprobs: torch.Tensor) -> torch.Tensor:
        return -logprobs.sum()

    return _update(learner, optimizer, samples, cross_entropy, temperature=1.0, max_grad_norm=max_grad_norm)


def _update(
    learner: Learner,
    optimizer: torch.optim.Optimizer,
    samples: Sequence[Sample],
    sample_loss: _SampleLoss,
    temperature: float,
    max_grad_norm: float,
    sampler: Sampler | None = None,
) -> dict[str, float]:
    """Take one optimizer step on the mean loss per sampled token, accumulating the gradient over micro-batches."""
    if not samples:
        return {"loss": 0.0, "grad_norm": 0.0}
    token_count = sum(len(sample.sampled_positions) for sample in samples)
    total_loss = 0.0
    optimizer.zero_grad()
    for index, micro_batch in enumerate(_passes(learner, samples)):
        # Released memory is slow to get back, and a step of one pass without sampling reuses the last step's well.
        if sampler or index > 0:
            release_freed_memory(learner.device)
        logprobs = compute_logprobs(learner, micro_batch, temperature, sampler)
        losses = [sample_loss(sample, values) for sample, values in zip(micro_batch, logprobs, strict=True)]
        loss = torch.stack(losses).sum() / token_count
        torch.autograd.backward(loss)
        total_loss += float(loss.detach())
    return apply_gradients(learner, optimizer, total_loss, max_grad_norm)


def apply_gradients(
    learner: Learner, optimizer: torch.optim.Optimizer, total_loss: float, max_grad_norm: float
) -> dict[str, float]:
    """Clip the gradients and take the step. Raises DivergenceError if they or the loss are not finite."""
    grad_norm = torch.nn.utils.clip_grad_norm_(learner.trainable_parameters(), max_grad_norm)
    if not (grad_norm + total_loss).isfinite():
        raise DivergenceError("the loss or its gradient is NaN or infinite")
    optimizer.step()
    return {"loss": total_loss, "grad_norm": float(grad_norm)}


def _passes(learner: Learner, samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    split = tree_micro_batches if learner.uses_prefix_tree else _padded_micro_batches
    return split(samples, learner.max_training_nodes)


def _padded_micro_batches(samples: Sequence[Sample], max_tokens: int) -> Iterator[list[Sample]]:
    """Split the samples into batches that have at most `max_tokens` with their padding, or else just one sample."""
    batch: list[Sample] = []
    for sample in sorted(samples, key=lambda sample: len(sample.tokens)):
        if batch and (len(batch) + 1) * len(sample.tokens) > max_tokens:
            yield batch
            batch = []
        batch.append(sample)
    yield batch


def tree_micro_batches(samples: Sequence[Sample], max_nodes: int) -> Iterator[list[Sample]]:
    """Split the samples into batches whose prefix trees have at most `max_nodes` nodes.

    A sample that is longer than the limit gets a batch of its own.
    """
    batch: list[Sample] = []
    tree = PrefixTree()
    # Sorting puts samples that share a prefix next to each other, so they tend to land in the same batch.
    for sample in sorted(samples, key=lambda sample: sample.tokens):
        new_nodes = len(sample.tokens) - len(tree.longest_prefix(sample.tokens))
        if batch and len(tree) + new_nodes > max_nodes:
            yield batch
            batch = []
            tree = PrefixTree()
        tree.add(sample.tokens)
        batch.append(sample)
    yield batch
