"""Attention for a whole range of a prefix tree's nodes at once, as training and prompts need it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from trainwright_torch.attention import Mask, attend_in_blocks, from_blocks, to_blocks
from trainwright_torch.blocks import arrange_in_blocks, batches_of_similar_length
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.prefix_tree import PrefixTree

_READ_COST = 32
"""This is higher than in decoding, because a pass copies its keys out of the cache in every layer."""
_BLOCKS_IN_A_CPU_BATCH = 2
"""Small batches need little padding, and their scores stay in the CPU's cache. A GPU takes all blocks at once."""


class _Batch(NamedTuple):
    """Blocks that are computed together."""

    queries: torch.Tensor
    key_nodes: torch.Tensor
    mask: Mask

    def gather(self, keys_and_values: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(keys_and_values.index_select(0, self.key_nodes.flatten()), 0, self.key_nodes.shape)

    def attend(self, query: torch.Tensor, keys_and_values: torch.Tensor, scale: float) -> torch.Tensor:
        return attend_in_blocks(query, self.gather(keys_and_values), self.mask.for_heads(query, keys_and_values), scale)


class PassAttention:
    """Attention for a range of consecutive nodes. Without a cache to read earlier nodes from, it must start at 0."""

    def __init__(self, tree: PrefixTree, nodes: range, cache: KVCache | None, device: torch.device) -> None:
        blocks = arrange_in_blocks(tree, nodes, _READ_COST)
        queries = torch.arange(blocks.visible[..., 0].size, device=device).view(len(blocks.visible), -1)
        batches = [(list(range(len(queries))), blocks)]
        if device.type == "cpu":
            batches = batches_of_similar_length(blocks, _BLOCKS_IN_A_CPU_BATCH)
        self._batches = [
            _Batch(
                queries[numbers].flatten(),
                torch.from_numpy(key_nodes).to(device),
                Mask(torch.from_numpy(visible).to(device)),
            )
            for numbers, (key_nodes, visible) in batches
        ]
        self._padding = queries.numel() - len(nodes)
        self._nodes = torch.arange(nodes.start, nodes.stop, device=device)
        self._cache = cache

    def __call__(self, layer: int, query: torch.Tensor, keys_and_values: torch.Tensor, scale: float) -> torch.Tensor:
        if self._cache is not None:
            keys_and_values = self._cache.write(layer, self._nodes, keys_and_values)
        padded = functional.pad(query, (0, 0, 0, 0, 0, self._padding)) if self._padding else query
        if not query.is_cpu:
            return self._batches[0].attend(padded, keys_and_values, scale)[: len(query)]
        attend: Callable[..., torch.Tensor] = _AttentionOnCpu.apply
        return attend(padded, keys_and_values, self._batches, scale)[: len(query)]


class _AttentionOnCpu(torch.autograd.Function):
    """Attends batch by batch, with a backward pass of plain matrix products.

    In bfloat16, these take half as long as the fused kernel's own backward pass. They also gather the keys again, so
    the copies need not be kept.
    """

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, keys_and_values: torch.Tensor, batches: Sequence[_Batch], scale: float
    ) -> torch.Tensor:
        ctx.save_for_backward(query, keys_and_values)
        ctx.batches, ctx.scale = batches, scale
        output = query.new_empty(query.shape)
        for batch in batches:
            attended = batch.attend(query.index_select(0, batch.queries), keys_and_values, scale)
            output.index_copy_(0, batch.queries, attended)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        all_queries, keys_and_values = ctx.saved_tensors
        query_gradient = all_queries.new_empty(all_queries.shape)
        total = keys_and_values.new_zeros(keys_and_values.shape, dtype=torch.float32)
        for batch in ctx.batches:
            key, value = (half.contiguous() for half in batch.gather(keys_and_values).transpose(1, 2).chunk(2, 1))
            query = all_queries.index_select(0, batch.queries).mul_(ctx.scale)
            scaled, gradient = to_blocks(query, key), to_blocks(gradients[0].index_select(0, batch.queries), key)

            weights = (scaled @ key.mT).add_(batch.mask.for_heads(query, keys_and_values)).softmax(-1)
            score_gradient = torch.ops.aten._softmax_backward_data(gradient @ value.mT, weights, -1, weights.dtype)
            query_gradient.index_copy_(0, batch.queries, from_blocks(score_gradient @ key, query))
            per_block = torch.cat([score_gradient.mT @ scaled, weights.mT @ gradient], 1)

            # A node that is a key of several blocks gets the sum of their gradients.
            per_key = per_block.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
            total.index_add_(0, batch.key_nodes.flatten(), per_key.flatten(0, 1))
        return query_gradient.mul_(ctx.scale), total.to(keys_and_values.dtype), None, None
