"""Attention on a CPU for decoding sequences that have few tokens in common.

Such a sequence has only one query for its keys, and PyTorch's fused attention is slow on so small a problem. Both
products of attention are weighted sums of a table's rows, which `embedding_bag` computes faster:

- The output is a sum of values, weighted by the softmax. The values are read where they are, in the cache.
- The scores are a sum of the rows of the transposed keys, weighted by the query. The keys are therefore copied into
  pages, which each hold the transposed keys of `PAGE_SIZE` consecutive tokens. Sequences share their common full pages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from trainwright_torch.attention import DecodeStep
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.prefix_tree import PrefixTree

PAGE_SIZE = 32
_MOST_READS_OF_A_KEY = 5
"""Pages read a shared key once for each sequence. Above this average, the fused kernel is used instead."""


class _Lookups(NamedTuple):
    """What a step reads in each layer. A bag is the list of a table's rows that are summed into one result."""

    query_of_page: torch.Tensor
    """For each page that a query head reads, the index of that head among the step's query heads."""
    place_of_page: torch.Tensor
    """For each such page, its index when every query head is padded to the same number of pages."""
    key_rows: torch.Tensor
    key_bag_starts: torch.Tensor
    value_rows: torch.Tensor
    value_bag_starts: torch.Tensor


class PagedAttention:
    """Attention for sequences that each grow by one token per step. It is used as `DecodeAttention` is."""

    def __init__(self, tree: PrefixTree, last_nodes: Sequence[int], max_steps: int, cache: KVCache) -> None:
        self._tree, self._cache = tree, cache
        paths = [tree.path(node) for node in last_nodes]
        page_of_name: dict[int | tuple[int, int], int] = {}
        nodes_of_page: list[list[int]] = []
        page_table = torch.zeros(len(paths), -(-(max(map(len, paths)) + max_steps) // PAGE_SIZE), dtype=torch.int32)
        for row, path in enumerate(paths):
            pages = []
            for start in range(0, len(path) + max_steps, PAGE_SIZE):
                nodes = path[start : start + PAGE_SIZE]
                # The last node of a full page determines all the others. A page with room belongs to one sequence.
                name = nodes[-1] if len(nodes) == PAGE_SIZE else (row, start)
                if name not in page_of_name:
                    page_of_name[name] = len(nodes_of_page)
                    nodes_of_page.append(nodes + [0] * (PAGE_SIZE - len(nodes)))
                pages.append(page_of_name[name])
            page_table[row, : len(pages)] = torch.tensor(pages)
        self._page_table = page_table
        """The pages of each row, in order."""
        self._nodes_of_page = torch.tensor(nodes_of_page, dtype=torch.int32)
        """The node in each place of each page. A free place holds node 0, which the mask hides."""
        self._key_pages: dict[int, torch.Tensor] = {}
        """For each layer, a tensor of the shape (pages, key-value heads, head_dim, PAGE_SIZE)."""

        new_keys = len(paths) * max_steps / 2
        self._reads_of_a_key = (sum(map(len, paths)) + new_keys) / (len(set().union(*paths)) + new_keys)

    def is_worthwhile(self, most_copied_keys: int) -> bool:
        """Return whether the sequences have few tokens in common, and the pages hold at most so many keys."""
        return self._reads_of_a_key <= _MOST_READS_OF_A_KEY and self._nodes_of_page.numel() <= most_copied_keys

    def begin_step(self, step: DecodeStep) -> None:
        """Prepare what all layers of this step have in common."""
        self._nodes = torch.tensor(step.nodes)
        self._input_of_row = torch.tensor(list(step.input_of_row.values()))
        depths = torch.tensor([self._tree.depths[node] for node in step.nodes])

        # Rows that are still identical are computed once, but each needs the new key in its own page.
        row_depths = depths[self._input_of_row]
        self._new_pages = self._page_table[list(step.input_of_row), row_depths // PAGE_SIZE].long()
        self._new_places = row_depths % PAGE_SIZE
        self._nodes_of_page[self._new_pages, self._new_places] = self._nodes[self._input_of_row].int()

        self._pages = self._page_table[step.row_of_input, : int(depths.max()) // PAGE_SIZE + 1]
        is_visible = torch.arange(self._pages.shape[1] * PAGE_SIZE) <= depths[:, None]
        self._mask = torch.where(is_visible, 0.0, -torch.inf)[:, None]
        self._is_page_read = is_visible[:, ::PAGE_SIZE]
        self._lookups_by_query_heads: dict[int, _Lookups] = {}

    def __call__(self, layer: int, query: torch.Tensor, keys_and_values: torch.Tensor, scale: float) -> torch.Tensor:
        cached = self._cache.write(layer, self._nodes, keys_and_values)
        _, query_heads, head_dim = query.shape
        key_heads = keys_and_values.shape[1] // 2
        if layer not in self._key_pages:
            # A sum has the type of its table, and bfloat16 would round the scores too coarsely for the softmax.
            keys = cached[:, :key_heads].index_select(0, self._nodes_of_page.flatten()).unflatten(0, (-1, PAGE_SIZE))
            self._key_pages[layer] = keys.permute(0, 2, 3, 1).contiguous().float()
        key_pages = self._key_pages[layer]
        key_pages[self._new_pages, :, :, self._new_places] = keys_and_values[self._input_of_row, :key_heads].float()
        if query_heads not in self._lookups_by_query_heads:
            self._lookups_by_query_heads[query_heads] = self._plan_lookups(query_heads, key_heads, head_dim)
        lookups = self._lookups_by_query_heads[query_heads]

        queries = (query.float() * scale).flatten(0, 1).index_select(0, lookups.query_of_page)
        scores = _weighted_sums(key_pages, lookups.key_rows, lookups.key_bag_starts, queries)
        weights = scores.view(len(query), query_heads, -1).add_(self._mask).softmax(-1)
        weights = weights.view(-1, PAGE_SIZE).index_select(0, lookups.place_of_page).to(cached.dtype)
        return _weighted_sums(cached, lookups.value_rows, lookups.value_bag_starts, weights).view(query.shape)

    def _plan_lookups(self, query_heads: int, key_heads: int, head_dim: int) -> _Lookups:
        is_read = self._is_page_read.repeat_interleave(query_heads, 0)
        query, column = is_read.nonzero(as_tuple=True)
        pages = self._pages[query // query_heads, column]
        key_head = (query % query_heads // (query_heads // key_heads)).int()
        key_rows = ((pages * key_heads + key_head) * head_dim)[:, None] + torch.arange(head_dim, dtype=torch.int32)
        value_rows = self._nodes_of_page.index_select(0, pages) * 2 * key_heads + (key_heads + key_head)[:, None]
        return _Lookups(
            query_of_page=query,
            place_of_page=query * is_read.shape[1] + column,
            key_rows=key_rows.flatten(),
            key_bag_starts=_starts(is_read.flatten() * head_dim),  # A page that is not read gets an empty bag.
            value_rows=value_rows.flatten(),
            value_bag_starts=_starts(is_read.sum(1) * PAGE_SIZE),
        )


def _starts(lengths: torch.Tensor) -> torch.Tensor:
    return (lengths.cumsum(0) - lengths).int()


def _weighted_sums(
    table: torch.Tensor, rows: torch.Tensor, bag_starts: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Return the weighted sum of each bag. The table's rows lie along its last axis."""
    return functional.embedding_bag(
        rows, table.flatten(0, -2), bag_starts, mode="sum", per_sample_weights=weights.flatten()
    )
