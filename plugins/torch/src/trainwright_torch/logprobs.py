"""The training pass: computes the log-probabilities of samples' tokens, so that they can be differentiated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trainwright_torch.checkpoints import Checkpoints
from trainwright_torch.choices import TokenChoices
from trainwright_torch.fused_linear import FusedLora
from trainwright_torch.learner import Learner
from trainwright_torch.padded_batches import logits_at
from trainwright_torch.pass_attention import PassAttention
from trainwright_torch.prefix_tree import PrefixTree
from trainwright_torch.samples import Sample


class _Target(NamedTuple):
    """A sampled token. If it was sampled among `choices`, then `earlier` are the reply's tokens before it."""

    token: int
    choices: TokenChoices | None
    earlier: tuple[int, ...]


def compute_logprobs(
    learner: Learner,
    samples: Sequence[Sample],
    temperature: float,
    checkpoints: Checkpoints | None = None,
    loras: Sequence[FusedLora] = (),
) -> list[torch.Tensor]:
    """Return the current log-probabilities of each sample's sampled tokens, from one pass through the model.

    `checkpoints` replace the forward pass, so they must come from sampling these samples with the current weights.
    `loras` saves fusing the adapter again for each pass. Differentiate the result before running the model again,
    because on CUDA the next pass may overwrite this one's activations.
    """
    if learner.uses_prefix_tree:
        logprobs = _logprobs_on_a_tree(learner, samples, temperature, checkpoints, loras or learner.fuse_loras())
    else:
        logprobs = _logprobs_of_padded_batch(learner, samples, temperature)
    return list(logprobs.split_with_sizes([len(sample.sampled_positions) for sample in samples]))


def _logprobs_on_a_tree(
    learner: Learner,
    samples: Sequence[Sample],
    temperature: float,
    checkpoints: Checkpoints | None,
    loras: Sequence[FusedLora],
) -> torch.Tensor:
    tree = PrefixTree()
    distinct: dict[tuple[int, _Target], int] = {}  # Samples that drew the same token at the same node share a result.
    result_of_token = []
    for sample in samples:
        path = tree.add(sample.tokens[:-1])  # The last token predicts nothing, so it needs no node.
        for position, target in zip(sample.sampled_positions, _targets(sample), strict=True):
            result_of_token.append(distinct.setdefault((path[position - 1], target), len(distinct)))

    predicting = _hidden_states(learner, tree, checkpoints, loras)[[node for node, _ in distinct]]
    apply: Callable[..., torch.Tensor] = _ChunkedLogprobs.apply
    return apply(predicting, learner, [target for _, target in distinct], temperature)[result_of_token]


def _hidden_states(
    learner: Learner, tree: PrefixTree, checkpoints: Checkpoints | None, loras: Sequence[FusedLora]
) -> torch.Tensor:
    if checkpoints:
        return checkpoints.hidden_states(tree, loras)
    graphs = learner.graphed_passes if torch.is_grad_enabled() else None
    if graphs and (replayed := graphs.hidden_states(tree, loras)) is not None:
        return replayed
    nodes = range(len(tree))
    return learner.hidden_states(tree, nodes, PassAttention(tree, nodes, None, learner.device), loras)


def _logprobs_of_padded_batch(learner: Learner, samples: Sequence[Sample], temperature: float) -> torch.Tensor:
    predicting_positions = [[position - 1 for position in sample.sampled_positions] for sample in samples]
    logits = logits_at(learner.network, [sample.tokens[:-1] for sample in samples], predicting_positions)
    targets = [target for sample in samples for target in _targets(sample)]
    if any(target.choices for target in targets):
        logits = logits + _restrict(torch.zeros_like(logits), targets)
    return torch.log_softmax(logits / temperature, -1)[range(len(targets)), [target.token for target in targets]]


def _targets(sample: Sample) -> list[_Target]:
    reply = tuple(sample.tokens[position] for position in sample.sampled_positions)
    return [
        _Target(token, sample.choices, reply[:index] if sample.choices else ()) for index, token in enumerate(reply)
    ]


def _restrict(logits: torch.Tensor, targets: Sequence[_Target]) -> torch.Tensor:
    """As in sampling, let a token compete only with the others that lead to a choice."""
    for row, target in enumerate(targets):
        if target.choices:
            target.choices.restrict(logits[row], target.earlier)
    return logits


class _ChunkedLogprobs(torch.autograd.Function):
    """Turns final hidden states into the log-probabilities of their targets, without keeping any logits.

    Each log-probability depends only on its own hidden state. The forward pass therefore computes that derivative
    while a chunk's logits exist, and the backward pass only scales it.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden_states: torch.Tensor, learner: Learner, targets: Sequence[_Target], temperature: float
    ) -> torch.Tensor:
        logprobs, derivatives = [], []
        size = learner.sizes.logit_rows
        for start in range(0, len(targets), size):
            chunk = targets[start : start + size]
            logits = _restrict(learner.logits(hidden_states[start : start + size]).float(), chunk)
            if temperature != 1:
                logits /= temperature
            tokens = torch.tensor([[target.token] for target in chunk], device=logits.device)
            all_logprobs = torch.log_softmax(logits, -1, out=logits)
            logprobs.append(all_logprobs.gather(1, tokens)[:, 0])
            if ctx.needs_input_grad[0]:
                # The derivative of a log-probability by the logits is the target's one-hot row minus the probabilities.
                negated = all_logprobs.exp_().scatter_(1, tokens, logprobs[-1].expm1()[:, None])
                derivatives.append(learner.hidden_state_gradient(negated.to(hidden_states.dtype)) / -temperature)
        if derivatives:
            ctx.save_for_backward(torch.cat(derivatives))
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.saved_tensors[0] * gradients[0][:, None], None, None, None
