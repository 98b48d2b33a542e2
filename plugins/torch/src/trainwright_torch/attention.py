"""Attention over a prefix tree, in which each node attends only to itself and its ancestors.

`DecodeAttention` serves sampling, and `pass_attention.py` serves training and prompts. Both run PyTorch's fused
attention on the blocks that `blocks.py` describes. On a CPU, sampling often uses `paged_attention.py` instead.

Importing this module registers the implementation with transformers, under the name `TREE_ATTENTION`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface

from trainwright_torch.blocks import arrange_in_blocks
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.prefix_tree import PrefixTree

TREE_ATTENTION = "trainwright_tree"

_DECODE_READ_COST = 8

Attention = Callable[[int, torch.Tensor, torch.Tensor, float], torch.Tensor]
"""Takes a layer's index, its queries, its keys and values, and the softmax scale, and returns the attended values.

The queries and the result have the shape (nodes, query heads, head_dim). The keys and values come as one tensor of the
shape (nodes, 2 * key-value heads, head_dim), with the keys first.
"""


class DecodeStep:
    """One step of decoding. Each unfinished sequence is a row, and rows with the same new node share an input."""

    def __init__(self, node_of_row: dict[int, int]) -> None:
        row_of_node = {node: row for row, node in node_of_row.items()}
        input_of_node = {node: index for index, node in enumerate(row_of_node)}
        self.nodes = list(row_of_node)
        """The node of each input. These are the nodes that the step must compute."""
        self.row_of_input = list(row_of_node.values())
        """For each input, one of the rows that share it."""
        self.input_of_row = {row: input_of_node[node] for row, node in node_of_row.items()}

    def padded_inputs(self, row_count: int) -> list[int]:
        """Return an input for every row. A finished row borrows the first input, and nothing reads its result."""
        return [self.input_of_row.get(row, 0) for row in range(row_count)]


def dense_attention(visible: torch.Tensor) -> Attention:
    """Return attention in which the nodes form one block. `visible` has the shape (queries, keys)."""
    mask = Mask(visible[None])

    def attend(layer: int, query: torch.Tensor, keys_and_values: torch.Tensor, scale: float) -> torch.Tensor:
        return attend_in_blocks(query, keys_and_values[None], mask.for_heads(query, keys_and_values), scale)

    return attend


class DecodeAttention:
    """Attention for sequences that each grow by one token per step, for at most `max_steps` steps.

    Each sequence is a row, and `last_nodes` are their latest nodes in the cache. The blocks' keys are copied out of the
    cache once. Each step then appends a key for every row to the row's block.
    """

    def __init__(
        self, tree: PrefixTree, last_nodes: Sequence[int], max_steps: int, cache: KVCache, device: torch.device
    ) -> None:
        blocks = arrange_in_blocks(tree, last_nodes, _DECODE_READ_COST, new_keys=max_steps // 2)
        block_count, self._block_size, self._key_count = blocks.visible.shape
        own_keys = torch.eye(self._block_size, dtype=torch.bool).repeat(block_count, 1, max_steps)
        self._mask = Mask(torch.cat([torch.from_numpy(blocks.visible), own_keys], -1).to(device))
        # Padding, and the places of future keys, are copies of node 0. The steps overwrite the latter.
        self._key_nodes = functional.pad(torch.from_numpy(blocks.key_nodes), (0, own_keys.shape[-1])).to(device)
        self._cache = cache
        self._keys_and_values: Sequence[torch.Tensor] = ()

    def begin_step(self, step: DecodeStep) -> None:
        """Prepare what all layers of this step have in common."""
        inputs = step.padded_inputs(self._mask.query_count)
        self._nodes, self._row_of_input, self._input_of_row = (
            torch.tensor(indices, device=self._key_nodes.device) for indices in (step.nodes, step.row_of_input, inputs)
        )
        self._key_count += self._block_size

    def __call__(self, layer: int, query: torch.Tensor, keys_and_values: torch.Tensor, scale: float) -> torch.Tensor:
        self._cache.write(layer, self._nodes, keys_and_values)
        self._keys_and_values = self._keys_and_values or self._cache.gather(self._key_nodes)
        new = keys_and_values.index_select(0, self._input_of_row).unflatten(0, (-1, self._block_size))
        in_use, mask = self._append(layer, new, self._mask.for_heads(query, keys_and_values))
        output = attend_in_blocks(query.index_select(0, self._input_of_row), in_use, mask, scale)
        return output.index_select(0, self._row_of_input)

    def _append(self, layer: int, new: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Add this step's keys and values to a layer's blocks. Return what to attend to, and the mask for that."""
        in_use = self._keys_and_values[layer][:, : self._key_count]
        in_use[:, -self._block_size :] = new
        return in_use, mask[..., : self._key_count]


class Mask:
    """Converts `Blocks.visible` to the additive mask that the kernel takes, once for all layers."""

    def __init__(self, visible: torch.Tensor) -> None:
        self.query_count = visible.shape[0] * visible.shape[1]
        """The number of queries in all blocks, padding included."""
        self._visible = visible
        self._by_group_size: dict[int, torch.Tensor] = {}

    def for_heads(self, query: torch.Tensor, keys_and_values: torch.Tensor) -> torch.Tensor:
        group_size = 2 * query.shape[1] // keys_and_values.shape[1]
        if group_size not in self._by_group_size:
            additive = query.new_zeros(self._visible.shape).masked_fill_(~self._visible, -torch.inf)
            self._by_group_size[group_size] = additive.repeat_interleave(group_size, 1)[:, None]
        return self._by_group_size[group_size]


def attend_in_blocks(
    query: torch.Tensor, keys_and_values: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    """Attend to keys and values of the shape (blocks, keys, 2 * key-value heads, head_dim)."""
    key, value = keys_and_values.transpose(1, 2).chunk(2, 1)
    output = functional.scaled_dot_product_attention(to_blocks(query, key), key, value, mask, scale=scale)
    return from_blocks(output, query)


def to_blocks(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Reshape to (blocks, key-value heads, rows, head_dim).

    In grouped-query attention, several query heads share a key-value head. Each such head becomes a row of its own, so
    that the kernel reads the keys once for all of them.
    """
    block_count, key_value_heads, _, head_dim = key.shape
    grouped = query.reshape(block_count, len(query) // block_count, key_value_heads, -1, head_dim)
    return grouped.transpose(1, 2).flatten(2, 3)


def from_blocks(blocks: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(blocks, 2, (len(query) // len(blocks), -1)).transpose(1, 2).reshape(query.shape)


def _transformers_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """Adapt an `Attention` to transformers' attention interface, for models that the fused decoder cannot run."""
    attention: Attention = options["tree_attention"]
    if any(options.get(name) is not None for name in ("sliding_window", "softcap", "s_aux")):
        raise NotImplementedError("tree attention has no windows, soft caps or attention sinks")
    # Transformers passes tensors of shape (1, heads, nodes, head_dim).
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = options.get("scaling") or 1 / math.sqrt(query.shape[-1])
    return attention(module.layer_idx, query, torch.cat([key, value], 1), scale)[None], None


AttentionInterface.register(TREE_ATTENTION, _transformers_attention)
