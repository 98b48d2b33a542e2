"""Gradient checkpointing, in which sampling serves as the forward pass of the training step that follows.

The sampler saves each node's hidden state before every decoder layer and after the last. Training then goes straight to
the backward pass, where it recomputes one layer at a time. That needs the activations of only one layer, so a pass can
be larger, and fewer passes repeat a group's prompt. It also skips each layer's last matrix product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainwright_torch.fused_decoder import FusedDecoder, SaveHiddenStates
from trainwright_torch.fused_linear import FusedLora, lora_matrices
from trainwright_torch.pass_attention import PassAttention
from trainwright_torch.prefix_tree import PrefixTree


class Checkpoints:
    """The hidden states of the nodes of a sampler's tree. They are valid for one set of weights only."""

    def __init__(self, decoder: FusedDecoder, tree: PrefixTree) -> None:
        self._decoder, self._tree = decoder, tree
        self._states = [torch.empty(0, decoder.hidden_size) for _ in range(decoder.layer_count + 1)]

    def reserve(self, node_count: int) -> None:
        """Make room for this many nodes."""
        for states in self._states:
            states.resize_(max(node_count, len(states)), states.shape[1])

    def saving(self, nodes: Sequence[int]) -> SaveHiddenStates:
        """Return the function with which the decoder saves the hidden states of these nodes."""
        rows = torch.tensor(nodes)
        return lambda layer, hidden: self._states[layer].index_copy_(0, rows, hidden)

    def covers(self, tokens: Sequence[int]) -> bool:
        """Return whether the sampler has run this sequence through the model."""
        return len(self._tree.longest_prefix(tokens)) == len(tokens)

    def hidden_states(self, tree: PrefixTree, loras: Sequence[FusedLora]) -> torch.Tensor:
        """Return the final hidden states of a tree of covered sequences, so that they can be differentiated."""
        rows = torch.tensor(self._tree.matching_nodes(tree))
        apply: Callable[..., torch.Tensor] = _RecomputedLayers.apply
        return self._decoder.normalize(apply(self._decoder, tree, self._states, rows, *lora_matrices(loras)))


class _RecomputedLayers(torch.autograd.Function):
    """Stands for all decoder layers. `rows` says where each node of the tree is in the saved `states`."""

    @staticmethod
    def forward(
        ctx: Any,
        decoder: FusedDecoder,
        tree: PrefixTree,
        states: Sequence[torch.Tensor],
        rows: torch.Tensor,
        *matrices: torch.Tensor,
    ) -> torch.Tensor:
        ctx.decoder, ctx.tree, ctx.states, ctx.rows = decoder, tree, states, rows
        ctx.save_for_backward(*matrices)
        return states[-1].index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        decoder: FusedDecoder = ctx.decoder
        gradient = gradients[0]
        rotary = decoder.rotary_tables(torch.tensor(ctx.tree.depths))
        attention = PassAttention(ctx.tree, range(len(ctx.tree)), None, gradient.device)
        totals = [torch.empty_like(stacked) for stacked in ctx.saved_tensors]
        for layer in reversed(range(decoder.layer_count)):
            hidden = ctx.states[layer].index_select(0, ctx.rows).requires_grad_()
            matrices = [stacked[layer].detach().requires_grad_() for stacked in ctx.saved_tensors]
            loras = list(map(FusedLora, matrices[::2], matrices[1::2]))
            with torch.enable_grad():
                output = decoder.run_layer(layer, hidden, rotary, attention, loras, only_for_gradient=True)
            gradient, *matrix_gradients = torch.autograd.grad(output, [hidden, *matrices], gradient)
            for total, matrix_gradient in zip(totals, matrix_gradients, strict=True):
                total[layer] = matrix_gradient
        return None, None, None, None, *totals
