"""Small training passes on CUDA. Each is padded to a round size, whose forward and backward pass are CUDA graphs."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainwright_torch.attention import dense_attention
from trainwright_torch.blocks import ancestor_mask
from trainwright_torch.cuda_graphs import GraphRecorder
from trainwright_torch.fused_decoder import FusedDecoder
from trainwright_torch.fused_linear import FusedLora, lora_matrices
from trainwright_torch.memory import PassSizes
from trainwright_torch.prefix_tree import PrefixTree

_SIZE_MULTIPLE = 128
_LARGEST_SIZE = 1024
_PASSES_BEFORE_RECORDING = 2
"""Recording takes about as long as this many ordinary passes, so a size must first have occurred so often."""


class GraphedPasses:
    """The recorded passes for one adapter. A pass must be differentiated before the GPU replays any other graph."""

    def __init__(self, decoder: FusedDecoder, recorder: GraphRecorder, sizes: PassSizes) -> None:
        self._decoder, self._recorder, self._sizes = decoder, recorder, sizes
        self._occurrences: Counter[int] = Counter()
        self._recordings: dict[int, _Recording] = {}
        self._loras: list[FusedLora] = []
        """The copy of the adapter that all recordings read."""

    def hidden_states(self, tree: PrefixTree, loras: Sequence[FusedLora]) -> torch.Tensor | None:
        """Return the final hidden states of the tree's nodes and of some padding, or None if a graph would not pay."""
        size = len(tree) + -len(tree) % _SIZE_MULTIPLE
        self._occurrences[size] += 1
        # The graphs keep their memory during sampling too, so they get only a small share.
        fits = size <= min(_LARGEST_SIZE, self._sizes.training_tokens // 8)
        if not fits or self._occurrences[size] <= _PASSES_BEFORE_RECORDING:
            return None
        if not self._loras:
            self._loras = [FusedLora(*(torch.zeros_like(each, requires_grad=True) for each in lora)) for lora in loras]
        if size not in self._recordings:
            self._recordings[size] = _Recording(self._decoder, self._recorder, self._loras, size)
        apply: Callable[..., torch.Tensor] = _Replay.apply
        return apply(self._recordings[size], tree, *lora_matrices(loras))


class _Recording:
    """The two graphs for one size, and their input tensors."""

    def __init__(self, decoder: FusedDecoder, recorder: GraphRecorder, loras: Sequence[FusedLora], size: int) -> None:
        self._matrices = matrices = lora_matrices(loras)
        self._tokens_and_positions = inputs = matrices[0].new_zeros((2, size), dtype=torch.int64)
        self._visible = visible = matrices[0].new_zeros((size, size), dtype=torch.bool)
        self._output_gradient = gradient = matrices[0].new_zeros((size, decoder.hidden_size))
        outputs = []

        def forward() -> torch.Tensor:
            attention = dense_attention(visible)
            outputs.append(decoder.hidden_states(inputs[0], inputs[1], attention, loras))
            return outputs[0].detach()

        self._replay_forward = recorder.record(forward)
        self._replay_backward = recorder.record(lambda: torch.autograd.grad(outputs, matrices, gradient))

    def forward(self, tree: PrefixTree, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        padding = [0] * (len(self._visible) - len(tree))
        self._tokens_and_positions.copy_(torch.tensor([tree.tokens + padding, tree.depths + padding]))
        self._visible.copy_(torch.from_numpy(ancestor_mask(tree, len(self._visible))))
        for copy, matrix in zip(self._matrices, matrices, strict=True):
            copy.detach().copy_(matrix)
        return self._replay_forward().clone()

    def backward(self, output_gradient: torch.Tensor) -> list[torch.Tensor]:
        self._output_gradient.copy_(output_gradient)
        return [gradient.clone() for gradient in self._replay_backward()]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, tree: PrefixTree, *matrices: torch.Tensor) -> torch.Tensor:
        ctx.recording = recording
        return recording.forward(tree, matrices)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.recording.backward(gradients[0])
