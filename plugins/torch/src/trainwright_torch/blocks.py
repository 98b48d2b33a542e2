"""Arranges attention over a prefix tree as a batch of small, dense problems that a fused kernel can run.

The queries are cut into blocks of equal size. The keys of a block are the ancestors of its queries, each listed once,
and a mask hides the keys that a query may not see. These are four queries, D to G, in blocks of two:

    A - B - D        block   queries   keys        mask
        |            0       D E       A B D E     D sees A B D, and E sees A B E
        + - E        1       F G       A C F G     F sees A C F, and G sees A C F G
    A - C - F - G

Large blocks read a shared prefix only once, and small blocks waste less on keys that the mask hides. So the size is
chosen for each pass, from the shape of the tree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainwright_torch.prefix_tree import ROOT, PrefixTree

_KEY_ALIGNMENT = 8
"""Unless the number of keys is a multiple of this, CUDA's kernel makes a padded copy of the mask in every layer."""


class Blocks(NamedTuple):
    """The keys and the mask of every block. Both are padded to the longest block, and the padding is hidden."""

    key_nodes: np.ndarray
    """The tree node of each key, with the shape (blocks, keys)."""
    visible: np.ndarray
    """Whether a query sees a key, with the shape (blocks, queries in a block, keys)."""


def arrange_in_blocks(tree: PrefixTree, nodes: Sequence[int], read_cost: int, new_keys: int = 0) -> Blocks:
    """Return the cheapest blocks in which each of `nodes`, in order, sees itself and its ancestors.

    Reading a key is taken to cost as much as comparing it with `read_cost` queries. `new_keys` is the number of keys
    that each query will add to its block later. A node may be ROOT, which sees nothing.
    """

    def cost(size: int) -> int:
        key_counts = [len(_key_columns(tree, block)) + size * new_keys for block in _cut(nodes, size)]
        return len(key_counts) * max(key_counts) * (read_cost + size)

    # Doubling the number of blocks, and not trying sizes that are powers of two, leaves little padding.
    size, lowest_cost, block_count = len(nodes), cost(len(nodes)), 1
    while size > 1:
        block_count *= 2
        smaller = -(-len(nodes) // block_count)
        if (smaller_cost := cost(smaller)) > lowest_cost:
            break
        size, lowest_cost = smaller, smaller_cost
    return _build(tree, _cut(nodes, size), size)


def batches_of_similar_length(blocks: Blocks, count: int) -> list[tuple[list[int], Blocks]]:
    """Split the blocks into batches of `count`, each padded only to its own longest block, and name their blocks."""
    key_counts = blocks.visible.any(1).sum(1)
    batches = []
    for numbers in _cut(np.argsort(key_counts, kind="stable").tolist(), count):
        longest = key_counts[numbers[-1]]
        batch = Blocks(blocks.key_nodes[numbers, :longest], blocks.visible[numbers, :, :longest])
        batches.append((list(numbers), batch))
    return batches


def ancestor_mask(tree: PrefixTree, size: int) -> np.ndarray:
    """Return the mask of a single block with all the nodes, padded to `size`. Padding sees only itself."""
    visible = np.eye(size, dtype=bool)
    for node, parent in enumerate(tree.parents):
        if parent != ROOT:
            visible[node] |= visible[parent]
    return visible


def _cut(nodes: Sequence[int], size: int) -> list[Sequence[int]]:
    return [nodes[start : start + size] for start in range(0, len(nodes), size)]


def _key_columns(tree: PrefixTree, queries: Sequence[int]) -> dict[int, int]:
    """Number the queries and all their ancestors."""
    columns: dict[int, int] = {}
    for node in queries:
        while node != ROOT and node not in columns:
            columns[node] = len(columns)
            node = tree.parents[node]
    return columns


def _build(tree: PrefixTree, blocks: Sequence[Sequence[int]], size: int) -> Blocks:
    columns_of_block = [_key_columns(tree, queries) for queries in blocks]
    key_count = max(map(len, columns_of_block))
    key_nodes = np.zeros((len(blocks), key_count + -key_count % _KEY_ALIGNMENT), dtype=np.int64)
    visible = np.zeros((len(blocks), size, key_nodes.shape[1]), dtype=bool)
    for queries, columns, keys, mask in zip(blocks, columns_of_block, key_nodes, visible, strict=True):
        keys[: len(columns)] = list(columns)
        rows: dict[int, int] = {}
        for row, node in enumerate(queries):
            if node != ROOT and tree.parents[node] in rows:
                # Copying the parent's row is faster than walking up the tree.
                mask[row] = mask[rows[tree.parents[node]]]
                mask[row, columns[node]] = True
            else:
                mask[row, [columns[ancestor] for ancestor in tree.path(node)]] = True
            rows[node] = row
        mask[len(queries) :, :1] = True  # A padding query that saw no key would give NaN.
    return Blocks(key_nodes, visible)
