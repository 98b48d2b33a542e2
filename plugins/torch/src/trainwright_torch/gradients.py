"""Accumulates the gradient of a batch over several passes, which on a CPU run side by side.

Torch's own threads split every operation, and wait for each other thousands of times in a pass. With a small model that
wastes much of the time, and far more if a core is also busy with something else. Whole passes wait only once.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from trainwright_torch.fused_linear import FusedLora, lora_matrices
from trainwright_torch.learner import Learner
from trainwright_torch.memory import PassSizes
from trainwright_torch.prefix_tree import PrefixTree
from trainwright_torch.samples import Sample

_MOST_WORKERS = 4
_MOST_REPETITION = {torch.bfloat16: 1.2, torch.float32: 1.05}
"""Each pass computes a shared prefix anew. Running side by side gains about this factor, so it must not cost more."""

# The threads are kept, because each new thread would have to start its own team of OpenMP threads.
_workers = ThreadPoolExecutor(_MOST_WORKERS, thread_name_prefix="pass")

PassLoss = Callable[[list[Sample], Sequence[FusedLora]], torch.Tensor]
"""Takes the samples of one pass and the result of `Learner.fuse_loras`, and returns the pass's part of the loss."""


def accumulate_gradients(learner: Learner, samples: Sequence[Sample], pass_loss: PassLoss, sizes: PassSizes) -> float:
    """Add the gradient of the summed losses to the learner's trainable parameters, and return that sum."""
    loras = learner.fuse_loras()
    # Each pass stops at the fused matrices, so the way from these to the parameters is taken only once.
    tensors = lora_matrices(loras) or learner.trainable_parameters()

    def run(passes: Sequence[list[Sample]]) -> tuple[float, list[torch.Tensor]]:
        total_loss, totals = 0.0, [torch.zeros_like(tensor, dtype=torch.float32) for tensor in tensors]
        for batch in passes:
            loss = pass_loss(batch, loras)
            for total, gradient in zip(totals, torch.autograd.grad(loss, tensors, materialize_grads=True), strict=True):
                total += gradient
            total_loss += float(loss.detach())
        return total_loss, totals

    count, passes = _count_workers(learner, samples, sizes), split_into_passes(learner, samples, sizes)
    if count > 1:
        shared = split_into_passes(learner, samples, sizes, count)
        is_faster = _nodes(shared) <= _MOST_REPETITION[learner.dtype] * _nodes(passes)
        count, passes = (count, shared) if is_faster else (1, passes)
    results = _side_by_side(run, [passes[worker::count] for worker in range(min(count, len(passes)))])
    # The results are added in a fixed order, so that a run can be repeated exactly.
    (total_loss, totals), *others = results
    for loss, gradients in others:
        total_loss += loss
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient
    torch.autograd.backward(tensors, [total.to(tensor.dtype) for total, tensor in zip(totals, tensors, strict=True)])
    return total_loss


def split_into_passes(
    learner: Learner, samples: Sequence[Sample], sizes: PassSizes, workers: int = 1
) -> list[list[Sample]]:
    """Split the samples into passes of similar sizes, of which `workers` fit in memory at once."""
    split = _tree_passes if learner.uses_prefix_tree else _padded_passes
    largest = min(sizes.training_tokens // workers, sizes.pass_tokens)
    if workers == 1:
        return list(split(samples, largest))
    rounds = -(-sum(1 for _ in split(samples, largest)) // workers)

    def fits_in_as_many_rounds(limit: int) -> bool:
        return sum(1 for _ in split(samples, limit)) <= rounds * workers

    limits = range(largest, 0, -16)[::-1]
    return list(split(samples, limits[bisect.bisect_left(limits, True, key=fits_in_as_many_rounds)]))


def _count_workers(learner: Learner, samples: Sequence[Sample], sizes: PassSizes) -> int:
    if learner.device.type != "cpu" or learner.fused_decoder is None:  # Only this is known to be safe in threads.
        return 1
    longest = max(len(sample.tokens) for sample in samples)
    most = min(_MOST_WORKERS, len(samples) // 2, sizes.training_tokens // longest)
    return max((count for count in range(1, most + 1) if torch.get_num_threads() % count == 0), default=1)


def _nodes(passes: Sequence[Sequence[Sample]]) -> int:
    trees = [PrefixTree() for _ in passes]
    for tree, batch in zip(trees, passes, strict=True):
        for sample in batch:
            tree.add(sample.tokens)
    return sum(map(len, trees))


def _side_by_side(
    run: Callable[[Sequence[list[Sample]]], tuple[float, list[torch.Tensor]]], shares: Sequence[Sequence[list[Sample]]]
) -> list[tuple[float, list[torch.Tensor]]]:
    """Run each share of the passes in a thread of its own, with an equal part of torch's threads."""
    if len(shares) == 1:
        return [run(shares[0])]
    threads = torch.get_num_threads()

    def run_share(share: Sequence[list[Sample]]) -> tuple[float, list[torch.Tensor]]:
        torch.set_num_threads(threads // len(shares))
        return run(share)

    futures = [_workers.submit(run_share, share) for share in shares]
    wait(futures)  # No share may still be running when a failure is raised.
    torch.set_num_threads(threads)
    return [future.result() for future in futures]


def _padded_passes(samples: Sequence[Sample], max_tokens: int) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    for sample in sorted(samples, key=lambda sample: len(sample.tokens)):
        if batch and (len(batch) + 1) * len(sample.tokens) > max_tokens:
            yield batch
            batch = []
        batch.append(sample)
    yield batch


def _tree_passes(samples: Sequence[Sample], max_nodes: int) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    tree = PrefixTree()
    # Sorting puts samples that share a prefix next to each other, so they tend to land in the same pass.
    for sample in sorted(samples, key=lambda sample: sample.tokens):
        new_nodes = len(sample.tokens) - len(tree.longest_prefix(sample.tokens))
        if batch and len(tree) + new_nodes > max_nodes:
            yield batch
            batch = []
            tree = PrefixTree()
        tree.add(sample.tokens)
        batch.append(sample)
    yield batch
