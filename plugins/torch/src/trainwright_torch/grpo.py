"""The GRPO update, which trains both the small model on its rollouts and the agent on its episodes.

The supervised update is also here, because it differs only in its loss.
"""

import statistics
from collections.abc import Callable, Sequence

import torch

from trainwright_torch.completion import DivergenceError
from trainwright_torch.fused_linear import FusedLora
from trainwright_torch.gradients import accumulate_gradients, split_into_passes
from trainwright_torch.learner import Learner
from trainwright_torch.logprobs import compute_logprobs
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import Sample

CLIP_EPSILON = 0.2
"""PPO's clipping range: the importance ratio is clipped to 1 ± this value."""
_MIN_ADVANTAGE = 1e-9
"""Smaller advantages are only the rounding error of subtracting the mean from equal rewards."""


_Loss = Callable[[Sequence[Sample], torch.Tensor], torch.Tensor]
"""Takes samples and the current log-probabilities of all their sampled tokens, and returns the sum of the losses."""


@torch.no_grad()
def add_reference_logprobs(learner: Learner, samples: Sequence[Sample], temperature: float) -> None:
    """Set each sample's `reference_logprobs` from the learner's current weights."""

    def compute() -> None:
        loras = learner.fuse_loras()
        for batch in split_into_passes(learner, samples, learner.sizes):
            for sample, logprobs in zip(batch, compute_logprobs(learner, batch, temperature, None, loras), strict=True):
                sample.reference_logprobs = logprobs.tolist()

    learner.sizes.retrying(compute)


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
    `temperature` must be the sampling temperature. Pass `sampler` only if it produced these samples with the current
    weights. Its cache is then freed, and its checkpoints are used.

    With a `kl_penalty`, every sample is trained on and needs its `reference_logprobs`. The metrics then include `kl`.

    The metrics are `loss`, `grad_norm`, `samples_trained` and `logprob_gap`. The gap is the largest difference between
    a token's log-probability in sampling and in training, which should be only rounding error. With checkpoints,
    both start from the same hidden states, so the gap checks only the output layer and the choice of tokens.

    Raises DivergenceError if the loss or the gradient is not finite.
    """
    trained_samples = [sample for sample in samples if kl_penalty or abs(sample.advantage) > _MIN_ADVANTAGE]
    logprob_gaps = [0.0]
    token_divergences: list[float] = []

    def clipped_loss(batch: Sequence[Sample], logprobs: torch.Tensor) -> torch.Tensor:
        advantages = logprobs.new_tensor([sample.advantage for sample in batch for _ in sample.sampled_positions])
        log_ratio = logprobs - logprobs.new_tensor([value for sample in batch for value in sample.logprobs])
        logprob_gaps.append(float(log_ratio.detach().abs().max()))
        ratio = log_ratio.exp()
        losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP_EPSILON, 1 + CLIP_EPSILON) * advantages)
        if kl_penalty:
            # This estimate of the KL divergence is unbiased and never negative. It is the one in the GRPO paper.
            reference = logprobs.new_tensor([value for sample in batch for value in sample.reference_logprobs])
            log_reference_ratio = reference - logprobs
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

    def cross_entropy(batch: Sequence[Sample], logprobs: torch.Tensor) -> torch.Tensor:
        return -logprobs.sum()

    return _update(learner, optimizer, samples, cross_entropy, temperature=1.0, max_grad_norm=max_grad_norm)


def _update(
    learner: Learner,
    optimizer: torch.optim.Optimizer,
    samples: Sequence[Sample],
    loss: _Loss,
    temperature: float,
    max_grad_norm: float,
    sampler: Sampler | None = None,
) -> dict[str, float]:
    """Take one optimizer step on the mean loss per sampled token, accumulating the gradient over micro-batches."""
    if not samples:
        return {"loss": 0.0, "grad_norm": 0.0}
    token_count = sum(len(sample.sampled_positions) for sample in samples)
    checkpoints = sampler.end_sampling() if sampler else None
    if checkpoints and not all(checkpoints.covers(sample.tokens[:-1]) for sample in samples):
        checkpoints = None

    def pass_loss(batch: list[Sample], loras: Sequence[FusedLora]) -> torch.Tensor:
        return loss(batch, torch.cat(compute_logprobs(learner, batch, temperature, checkpoints, loras))) / token_count

    def accumulate() -> float:
        sizes = learner.sizes.with_checkpoints() if checkpoints else learner.sizes
        return accumulate_gradients(learner, samples, pass_loss, sizes)

    optimizer.zero_grad()
    total_loss = learner.sizes.retrying(accumulate, optimizer.zero_grad)
    grad_norm = torch.nn.utils.clip_grad_norm_(learner.trainable_parameters(), max_grad_norm)
    if not (grad_norm + total_loss).isfinite():
        raise DivergenceError("the loss or its gradient is NaN or infinite")
    optimizer.step()
    return {"loss": total_loss, "grad_norm": float(grad_norm)}
