"""Decoding on CUDA. Each round records one step as a CUDA graph, and replays it for the remaining steps."""

from collections.abc import Callable, Sequence

import torch

from trainwright_torch.attention import DecodeAttention, DecodeStep
from trainwright_torch.cuda_graphs import GraphRecorder
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.prefix_tree import PrefixTree

_STEPS_BEFORE_RECORDING = 2
"""The first step creates the tensors that later steps update. The second spares very short replies a recording."""


class FixedShapeAttention(DecodeAttention):
    """`DecodeAttention` in which every step has an input for each row, and the places of future keys are only masked.

    The inputs beyond a step's own repeat its first input.
    """

    def __init__(
        self, tree: PrefixTree, last_nodes: Sequence[int], max_steps: int, cache: KVCache, device: torch.device
    ) -> None:
        super().__init__(tree, last_nodes, max_steps, cache, device)
        self._tree = tree
        self._indices = torch.empty(6, self._mask.query_count, dtype=torch.int64, device=device)
        self.tokens, self.positions, self._nodes, self._row_of_input, self._input_of_row, places = self._indices
        self._new_places = places[: self._block_size]

    def begin_step(self, step: DecodeStep) -> None:
        row_count = self._mask.query_count
        padding = row_count - len(step.nodes)
        nodes = step.nodes + step.nodes[:1] * padding
        indices = [
            [self._tree.tokens[node] for node in nodes],
            [self._tree.depths[node] for node in nodes],
            nodes,
            step.row_of_input + step.row_of_input[:1] * padding,
            step.padded_inputs(row_count),
            range(self._key_count, self._key_count + row_count),
        ]
        self._indices.copy_(torch.tensor(indices))
        self._key_count += self._block_size

    def _append(self, layer: int, new: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if layer == 0:
            is_future = torch.arange(mask.shape[-1], device=mask.device) > self._new_places[-1]
            self._mask_of_step = mask.masked_fill(is_future, -torch.inf)
        return self._keys_and_values[layer].index_copy_(1, self._new_places, new), self._mask_of_step


class GraphedSteps:
    """Computes the steps of one round. `run_model` returns the hidden states for the inputs that `attention` holds."""

    def __init__(
        self, attention: FixedShapeAttention, run_model: Callable[[], torch.Tensor], recorder: GraphRecorder
    ) -> None:
        self._attention, self._run_model, self._recorder = attention, run_model, recorder
        self._steps_taken = 0

    def __call__(self, step: DecodeStep) -> torch.Tensor:
        self._attention.begin_step(step)
        if self._steps_taken == _STEPS_BEFORE_RECORDING:
            self._run_model = self._recorder.record(self._run_model)
        self._steps_taken += 1
        return self._run_model()
