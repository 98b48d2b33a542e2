"""What a sampler caches about the prefix-tree nodes that it has already run through the model."""

from collections.abc import Sequence

import torch

from trainwright_torch.fused_linear import FusedLora

_FINAL_HIDDEN = "final hidden states"
_MIN_SPARE_NODES = 512


class KVCache:
    """Holds each layer's keys and values, and the final hidden state, for every computed node.

    The contents are valid for one set of weights only. The cache also holds two things that save repeated work under
    those weights: `fused_loras` and `frozen_outputs`.

    `frozen_output_capacity` is the number of nodes that `frozen_outputs` has room for. With 0, none are saved.
    """

    def __init__(self, *, frozen_output_capacity: int = 0) -> None:
        self._buffers: dict[int | str, torch.Tensor] = {}
        """One buffer per layer index, and one for the final hidden states. Nodes lie along the second-last axis."""
        self._frozen_output_capacity = frozen_output_capacity
        self.fused_loras: list[FusedLora] | None = None
        """The fused decoder's LoRA matrices, which it builds in the first forward pass and reuses in the others."""
        self.frozen_outputs: dict[int, torch.Tensor] | None = {} if frozen_output_capacity else None
        """Each frozen linear layer's output at every node, by the layer's index in the fused decoder.

        Computing these outputs is most of a training forward pass over the same nodes, so training can reuse them.
        Setting this attribute to None discards them and stops the cache from saving more.
        """

    def write_keys_and_values(self, layer: int, start: int, keys_and_values: torch.Tensor) -> torch.Tensor:
        """Store a layer's entries for the nodes from `start` on, and return its entries for all nodes so far.

        Both tensors have the shape (2, key-value heads, nodes, head_dim).
        """
        return self._write(layer, start, keys_and_values)

    def write_hidden_states(self, start: int, hidden_states: torch.Tensor) -> None:
        """Store the final hidden states of the nodes from `start` on."""
        self._write(_FINAL_HIDDEN, start, hidden_states)

    def read_hidden_states(self, nodes: Sequence[int]) -> torch.Tensor:
        return self._read(_FINAL_HIDDEN, nodes)

    def write_frozen_output(self, linear_index: int, start: int, output: torch.Tensor) -> None:
        """Store a frozen linear layer's output for the nodes from `start` on, unless saving is turned off."""
        if self.frozen_outputs is None:
            return
        # Each layer gets one large block. Training frees the blocks one by one, and the allocator reuses each block for
        # activations. A separate tensor for every sampling pass would leave only holes that are too small to reuse.
        if linear_index not in self.frozen_outputs:
            self.frozen_outputs[linear_index] = output.new_empty((self._frozen_output_capacity, output.shape[1]))
        self.frozen_outputs[linear_index][start : start + len(output)] = output

    def keep_only(self, nodes: Sequence[int]) -> None:
        """Drop all other nodes and the frozen outputs. `nodes` are renumbered from 0, as `PrefixTree.subtree` does."""
        self.frozen_outputs = None
        for name in self._buffers:
            self._write(name, 0, self._read(name, nodes))

    def _write(self, name: int | str, start: int, entries: torch.Tensor) -> torch.Tensor:
        stop = start + entries.shape[-2]
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape[-2] < stop:
            # Spare room avoids copying the whole buffer for each new token.
            capacity = stop + max(_MIN_SPARE_NODES, stop // 4)
            grown = entries.new_empty((*entries.shape[:-2], capacity, entries.shape[-1]))
            if buffer is not None:
                grown[..., :start, :] = buffer[..., :start, :]
            buffer = self._buffers[name] = grown
        buffer[..., start:stop, :] = entries
        return buffer[..., :stop, :]

    def _read(self, name: int | str, nodes: Sequence[int]) -> torch.Tensor:
        return self._buffers[name][..., list(nodes), :]
