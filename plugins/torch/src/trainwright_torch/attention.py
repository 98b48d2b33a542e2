"""Attention over a prefix tree, in which each node attends only to itself and its ancestors.

Importing this module registers the implementation with transformers, under the name `TREE_ATTENTION`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface

from trainwright_torch.kv_cache import KVCache

TREE_ATTENTION = "trainwright_tree"

_GATHER_BELOW_FRACTION = 0.7
"""If a batch attends to less than this fraction of the tree, copying out just those keys and values pays off."""

FrozenOutputLookup = Callable[[int], torch.Tensor]
"""Takes the index of a frozen linear layer, and returns the output that sampling saved for a batch's nodes."""


@dataclass(frozen=True)
class TreeBatch:
    """Describes the consecutive tree nodes that one forward pass computes."""

    start: int
    """The first node. It must be 0 if there is no cache, because earlier nodes are read from the cache."""
    mask: torch.Tensor
    """The additive attention mask (0 or -inf), with a row per node of the batch and a column per key."""
    key_nodes: torch.Tensor | None
    """The nodes that the mask's columns stand for. None means every node up to the end of the batch."""
    cache: KVCache | None
    frozen_outputs: FrozenOutputLookup | None = None
    """Set in a training pass that can reuse what sampling computed."""


def additive_mask(
    visible: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Convert the result of `PrefixTree.ancestor_mask` into the `mask` and `key_nodes` of a `TreeBatch`."""
    attended = visible.any(0)
    key_nodes = None
    if attended.sum() < _GATHER_BELOW_FRACTION * len(attended):
        key_nodes = attended.nonzero()[:, 0]
        visible = visible[:, key_nodes]
        key_nodes = key_nodes.to(device)
    blocked = ~visible.to(device)
    mask = torch.zeros(blocked.shape, dtype=dtype, device=device).masked_fill_(blocked, -torch.inf)
    return mask, key_nodes


def tree_attention(
    layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: TreeBatch, scale: float | None
) -> torch.Tensor:
    """Compute one layer's attention for a batch, and add the batch's keys and values to its cache, if it has one.

    `query` and the result have the shape (nodes, query heads, head_dim). `key` and `value` have the shape
    (nodes, key-value heads, head_dim).
    """
    node_count, query_heads, head_dim = query.shape
    keys_and_values = torch.stack([key.transpose(0, 1), value.transpose(0, 1)])
    if batch.cache is not None:
        keys_and_values = batch.cache.write_keys_and_values(layer, batch.start, keys_and_values)
    if batch.key_nodes is not None:
        keys_and_values = keys_and_values.index_select(-2, batch.key_nodes)

    # In grouped-query attention, several query heads share one key-value head. Laying the tensors out as
    # (key-value heads, group, nodes, head_dim) lets `expand` share the keys and values without a copy per query head.
    group_size = query_heads // key.shape[1]
    key, value = keys_and_values[:, :, None].expand(-1, -1, group_size, -1, -1)
    query = query.view(node_count, -1, group_size, head_dim).permute(1, 2, 0, 3)
    output = functional.scaled_dot_product_attention(query, key, value, attn_mask=batch.mask, scale=scale)
    return output.permute(2, 0, 1, 3).reshape(node_count, query_heads, -1)


def _transformers_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """Adapt `tree_attention` to transformers' attention interface, for models that the fused decoder cannot run."""
    batch: TreeBatch = options["tree_batch"]
    if any(options.get(name) is not None for name in ("sliding_window", "softcap", "s_aux")):
        raise NotImplementedError("tree attention has no windows, soft caps or attention sinks")
    # Transformers passes tensors of shape (1, heads, nodes, head_dim).
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output = tree_attention(module.layer_idx, query, key, value, batch, options.get("scaling"))
    return output[None], None


AttentionInterface.register(TREE_ATTENTION, _transformers_attention)
