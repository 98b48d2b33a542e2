"""A faster supervised step for CPUs: each core computes the gradient of its own share of the batch.

Torch's own threads split every operation, and wait for each other thousands of times in a step. With a small model that
wastes much of the time, and far more if a core is also busy with something else. Shares wait only once.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from trainwright_torch.grpo import Sample, apply_gradients, compute_logprobs, tree_micro_batches
from trainwright_torch.learner import Learner

_MOST_SHARES = 4
"""With more cores than this, a share would be too small to multiply matrices efficiently."""

# The threads are kept, because a new thread would get new memory, which is slow to touch for the first time.
_threads = ThreadPoolExecutor(_MOST_SHARES, thread_name_prefix="sft")


def can_share(learner: Learner) -> bool:
    """Return whether `shared_step` can be used. Only the fused decoder is known to be safe to use from threads."""
    return learner.device.type == "cpu" and learner.fused_decoder is not None


def shared_step(
    learner: Learner, optimizer: torch.optim.Optimizer, samples: Sequence[Sample], max_grad_norm: float
) -> dict[str, float]:
    """Make the same update as `supervised_step`, apart from rounding. Raises DivergenceError as that does."""
    cores = torch.get_num_threads()
    count = cores if cores <= min(_MOST_SHARES, len(samples) // 2) else 1
    parameters = learner.trainable_parameters()
    token_count = sum(len(sample.sampled_positions) for sample in samples)

    def loss_and_gradients(share: list[Sample]) -> tuple[float, Sequence[torch.Tensor]]:
        total_loss = 0.0
        totals: Sequence[torch.Tensor] = ()
        for batch in tree_micro_batches(share, learner.max_training_nodes // count):
            with torch.autocast("cpu", torch.bfloat16, enabled=learner.mixes_precision):
                loss = -torch.cat(compute_logprobs(learner, batch, temperature=1.0)).sum() / token_count
            gradients = torch.autograd.grad(loss, parameters)
            totals = [total + new for total, new in zip(totals, gradients, strict=True)] if totals else gradients
            total_loss += float(loss.detach())
        return total_loss, totals

    optimizer.zero_grad()
    with _torch_threads(cores // count):
        if count == 1:
            results = [loss_and_gradients(list(samples))]
        else:
            futures = [_threads.submit(loss_and_gradients, share) for share in _split_evenly(samples, count)]
            wait(futures)  # No share may still be running when a failure is raised.
            results = [future.result() for future in futures]
        # The shares are added in a fixed order, so that a run can be repeated exactly.
        for index, parameter in enumerate(parameters):
            parameter.grad = functools.reduce(torch.add, [gradients[index] for _, gradients in results]).contiguous()
        return apply_gradients(learner, optimizer, sum(loss for loss, _ in results), max_grad_norm)


def _split_evenly(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    shares: list[list[Sample]] = [[] for _ in range(count)]
    for sample in sorted(samples, key=lambda sample: len(sample.tokens), reverse=True):
        min(shares, key=lambda share: sum(len(member.tokens) for member in share)).append(sample)
    return shares


@contextlib.contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
