"""GRPO, for the inner loop's rollouts and the outer loop's episodes alike."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from trainwright import Turn
from trainwright_torch.learner import Learner
from trainwright_torch.sampler import Diverged, Sampler
from trainwright_torch.tree import Tree

CLIP = 0.2
_NEGLIGIBLE = 1e-9


@dataclass
class Sample:
    """One unbroken token sequence. `own` has the positions that the policy sampled, the only ones in the loss."""

    advantage: float
    tokens: tuple[int, ...] = ()
    own: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def samples_of(turns: Iterable[Turn], advantage: float) -> list[Sample]:
    """Join a conversation's turns. Where a prompt does not extend the tokens so far, a new sample starts."""
    samples: list[Sample] = []
    for turn in turns:
        if not samples or turn.prompt_ids[: len(samples[-1].tokens)] != samples[-1].tokens:
            samples.append(Sample(advantage))
        sample = samples[-1]
        sample.tokens = turn.prompt_ids + turn.sampled_ids
        sample.own += range(len(turn.prompt_ids), len(sample.tokens))
        sample.logprobs += turn.logprobs
    return samples


def group_samples(group: Sequence[tuple[Sequence[Turn], float]]) -> list[Sample]:
    """A group's conversations, each with its reward less the group's mean.

    Nothing is divided by the spread, which would blow noise up to the size of a real difference.
    """
    mean = statistics.fmean(reward for _, reward in group) if group else 0.0
    return [sample for turns, reward in group for sample in samples_of(turns, reward - mean)]


def logprobs(
    learner: Learner, samples: Sequence[Sample], temperature: float, sampler: Sampler | None = None
) -> list[torch.Tensor]:
    """The log-probabilities of each sample's own tokens, in one pass over their prefix tree.

    A `sampler` that made them with the present weights spares most of that pass.
    """
    tree = Tree()
    paths = [tree.add(sample.tokens[:-1]) for sample in samples]
    sources = [path[position - 1] for sample, path in zip(samples, paths, strict=True) for position in sample.own]
    targets = [sample.tokens[position] for sample in samples for position in sample.own]
    nodes, rows = torch.tensor(sources).unique(return_inverse=True)
    hidden = learner.hidden(tree, 0, len(tree), known=sampler.known(tree) if sampler else None)
    logits = learner.logits(hidden[nodes]) / temperature
    chosen = torch.log_softmax(logits, dim=-1)[rows, torch.tensor(targets)]
    return list(chosen.split([len(sample.own) for sample in samples]))


def grpo_step(
    learner: Learner,
    optimizer: torch.optim.Optimizer,
    samples: Sequence[Sample],
    temperature: float,
    max_norm: float,
    sampler: Sampler | None = None,
) -> dict[str, float]:
    """One update with the clipped importance-sampling loss. Without any advantage, nothing changes."""
    useful = [sample for sample in samples if abs(sample.advantage) > _NEGLIGIBLE]
    gaps = [0.0]

    def loss(sample: Sample, current: torch.Tensor) -> torch.Tensor:
        shift = current - current.new_tensor(sample.logprobs)
        gaps.append(float(shift.detach().abs().max()))
        ratio = shift.exp()
        return -torch.minimum(ratio * sample.advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * sample.advantage).sum()

    metrics = _update(learner, optimizer, useful, loss, temperature, max_norm, sampler)
    return {**metrics, "samples_trained": len(useful), "logprob_gap": max(gaps)}


def imitation_step(learner: Learner, optimizer: torch.optim.Optimizer, samples: Sequence[Sample]) -> dict[str, float]:
    """One supervised update on the samples' own tokens."""
    return _update(learner, optimizer, samples, lambda _, current: -current.sum(), 1.0, 1.0)


def _update(
    learner: Learner,
    optimizer: torch.optim.Optimizer,
    samples: Sequence[Sample],
    loss_of: Callable[[Sample, torch.Tensor], torch.Tensor],
    temperature: float,
    max_norm: float,
    sampler: Sampler | None = None,
) -> dict[str, float]:
    if not samples:
        return {"loss": 0.0, "grad_norm": 0.0}
    count, total = sum(len(sample.own) for sample in samples), 0.0
    optimizer.zero_grad()
    for pack in _packs(samples, learner.nodes_a_pass):
        learner.return_freed_memory()
        loss = torch.stack(list(map(loss_of, pack, logprobs(learner, pack, temperature, sampler)))).sum() / count
        torch.autograd.backward(loss)
        total += float(loss.detach())
    norm = torch.nn.utils.clip_grad_norm_(learner.parameters(), max_norm)
    if not (norm + total).isfinite():
        raise Diverged("the loss or its gradient is NaN or infinite")
    optimizer.step()
    return {"loss": total, "grad_norm": float(norm)}


def _packs(samples: Sequence[Sample], limit: int) -> Iterator[list[Sample]]:
    """Runs of samples whose tree has at most `limit` nodes. A longer sample goes alone."""
    pack: list[Sample] = []
    tree = Tree()
    for sample in sorted(samples, key=lambda sample: sample.tokens):
        if pack and len(tree) + len(sample.tokens) - len(tree.find(sample.tokens)) > limit:
            yield pack
            pack, tree = [], Tree()
        tree.add(sample.tokens)
        pack.append(sample)
    yield pack
