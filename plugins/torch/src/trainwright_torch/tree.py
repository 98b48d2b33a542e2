"""Many token sequences as one prefix tree, so that what they share is computed once.

The nodes go through the model as a single row. Each keeps its depth as its position and attends only
to its ancestors, which gives the same numbers as running every sequence alone.
"""

from collections.abc import Sequence

import numpy as np
import torch

_ROOT = -1


class Tree:
    """Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        node = self._children.setdefault((parent, token), len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == _ROOT else self.depths[parent] + 1)
        return node

    def add(self, tokens: Sequence[int]) -> list[int]:
        """The nodes of a sequence, made where they are new."""
        path, node = [], _ROOT
        for token in tokens:
            node = self.child(node, token)
            path.append(node)
        return path

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The nodes of the longest prefix that is already there."""
        path: list[int] = []
        for token in tokens:
            node = self._children.get((path[-1] if path else _ROOT, token))
            if node is None:
                break
            path.append(node)
        return path

    def locate(self, other: "Tree") -> list[int] | None:
        """Where each of another tree's nodes is in this one, or None if any is missing."""
        nodes: list[int] = []
        for parent, token in zip(other.parents, other.tokens, strict=True):
            if (node := self._children.get((_ROOT if parent == _ROOT else nodes[parent], token))) is None:
                return None
            nodes.append(node)
        return nodes

    def subtree(self, nodes: Sequence[int]) -> "Tree":
        """The tree of these nodes, which are in order and include their ancestors."""
        tree, renamed = Tree(), {_ROOT: _ROOT}
        for node in nodes:
            renamed[node] = tree.child(renamed[self.parents[node]], self.tokens[node])
        return tree

    def visible(self, start: int, stop: int) -> torch.Tensor:
        """For each node from `start` to `stop`, which nodes it attends to."""
        mask = np.zeros((stop - start, stop), dtype=bool)
        for row, node in enumerate(range(start, stop)):
            chain = [node]
            while (parent := self.parents[chain[-1]]) != _ROOT and parent < start:
                chain.append(parent)
            if parent != _ROOT:
                mask[row] = mask[parent - start]
            mask[row, chain] = True
        return torch.from_numpy(mask)
