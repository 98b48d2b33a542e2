"""Stores many token sequences as one prefix tree (a trie), so that a shared prefix is computed only once.

Each node is one token. The model receives all the nodes as a single sequence, in which a node's position id is its
depth and a node attends only to itself and its ancestors. That gives the same outputs as running each of the original
sequences alone. For example, the sequences A B C and A B D make four nodes:

    node   token   position   attends to
    0      A       0          0
    1      B       1          0 1
    2      C       2          0 1 2
    3      D       2          0 1 3
"""

from collections.abc import Sequence

import numpy as np
import torch

_ROOT = -1
"""The parent of each sequence's first token. The root is not itself a node."""


class PrefixTree:
    """A trie of token ids. Nodes are numbered as they are added, so a parent always comes before its children.

    `tokens`, `parents` and `depths` are indexed by node.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        """Maps (parent node, token) to the child node."""

    def __len__(self) -> int:
        return len(self.tokens)

    def add_child(self, parent: int, token: int) -> int:
        """Return the node for `token` under `parent`, creating the node if it is new."""
        node = self._children.get((parent, token))
        if node is None:
            node = len(self.tokens)
            self._children[parent, token] = node
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == _ROOT else self.depths[parent] + 1)
        return node

    def add(self, tokens: Sequence[int]) -> list[int]:
        """Add a sequence, and return the node of each of its tokens."""
        path = []
        node = _ROOT
        for token in tokens:
            node = self.add_child(node, token)
            path.append(node)
        return path

    def longest_prefix(self, tokens: Sequence[int]) -> list[int]:
        """Return the nodes of the longest prefix of `tokens` that is already in the tree."""
        path = []
        parent = _ROOT
        for token in tokens:
            node = self._children.get((parent, token))
            if node is None:
                break
            path.append(node)
            parent = node
        return path

    def matching_nodes(self, other: "PrefixTree") -> list[int] | None:
        """Return this tree's number for each node of `other`, or None if this tree lacks any of those nodes."""
        matches: list[int] = []
        for other_parent, token in zip(other.parents, other.tokens, strict=True):
            parent = _ROOT if other_parent == _ROOT else matches[other_parent]
            node = self._children.get((parent, token))
            if node is None:
                return None
            matches.append(node)
        return matches

    def subtree(self, nodes: Sequence[int]) -> "PrefixTree":
        """Return a tree of only `nodes`, renumbered from 0. They must be sorted and include all their ancestors."""
        tree = PrefixTree()
        new_numbers = {_ROOT: _ROOT}
        for node in nodes:
            new_parent = new_numbers[self.parents[node]]
            new_numbers[node] = tree.add_child(new_parent, self.tokens[node])
        return tree

    def ancestor_mask(self, start: int, stop: int) -> torch.Tensor:
        """Return a boolean (stop - start, stop) mask of the nodes that each node in `range(start, stop)` sees."""
        mask = np.zeros((stop - start, stop), dtype=bool)
        for row, node in enumerate(range(start, stop)):
            parent = self.parents[node]
            if parent >= start:
                # The parent's row is already filled in, and copying it is faster than walking up the tree.
                mask[row] = mask[parent - start]
                mask[row, node] = True
            else:
                mask[row, self._path_to_root(node)] = True
        return torch.from_numpy(mask)

    def _path_to_root(self, node: int) -> list[int]:
        path = []
        while node != _ROOT:
            path.append(node)
            node = self.parents[node]
        return path
