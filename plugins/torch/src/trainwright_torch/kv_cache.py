"""The keys and values of the prefix-tree nodes that a sampler has already run through the model."""

from collections.abc import Sequence

import torch


class KVCache:
    """Holds a row for each node in each layer. It is valid for one set of weights only.

    All layers share one tensor. The system takes a block of that size back when it is freed, whereas a tensor for each
    layer would leave holes in the heap every time that the cache grows.
    """

    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._capacity = 0
        self._entries: torch.Tensor | None = None
        """The shape is (layers, nodes, 2 * key-value heads, head_dim). The first write reveals the last two sizes."""

    def reserve(self, node_count: int) -> None:
        """Make room for this many nodes."""
        if node_count <= self._capacity:
            return
        self._capacity = node_count
        if (old := self._entries) is not None:
            self._entries = old.new_empty((self._layers, node_count, *old.shape[2:]))
            self._entries[:, : old.shape[1]] = old

    def write(self, layer: int, nodes: torch.Tensor, keys_and_values: torch.Tensor) -> torch.Tensor:
        """Store a layer's entries for these nodes, and return the layer's entries for all nodes."""
        if self._entries is None:
            self._entries = keys_and_values.new_empty((self._layers, self._capacity, *keys_and_values.shape[1:]))
        return self._entries[layer].index_copy_(0, nodes, keys_and_values)

    def gather(self, nodes: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return a copy of each layer's entries for a tensor of nodes. Something must have been written before."""
        assert self._entries is not None
        return torch.unflatten(self._entries.index_select(1, nodes.flatten()), 1, nodes.shape).unbind()

    def keep_only(self, nodes: Sequence[int]) -> None:
        """Drop all other nodes. `nodes` are renumbered from 0, as `PrefixTree.subtree` does."""
        for entries in () if self._entries is None else self._entries:
            entries[: len(nodes)] = entries[list(nodes)]
