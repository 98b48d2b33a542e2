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

ROOT = -1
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
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node

    def add(self, tokens: Sequence[int]) -> list[int]:
        """Add a sequence, and return the node of each of its tokens."""
        path = []
        node = ROOT
        for token in tokens:
            node = self.add_child(node, token)
            path.append(node)
        return path

    def longest_prefix(self, tokens: Sequence[int]) -> list[int]:
        """Return the nodes of the longest prefix of `tokens` that is already in the tree."""
        path = []
        parent = ROOT
        for token in tokens:
            node = self._children.get((parent, token))
            if node is None:
                break
            path.append(node)
            parent = node
        return path

    def matching_nodes(self, other: "PrefixTree") -> list[int]:
        """Return this tree's number for each node of `other`. Raises KeyError if this tree lacks one of them."""
        matches: list[int] = []
        for other_parent, token in zip(other.parents, other.tokens, strict=True):
            parent = ROOT if other_parent == ROOT else matches[other_parent]
            matches.append(self._children[parent, token])
        return matches

    def subtree(self, nodes: Sequence[int]) -> "PrefixTree":
        """Return a tree of only `nodes`, renumbered from 0. They must be sorted and include all their ancestors."""
        tree = PrefixTree()
        new_numbers = {ROOT: ROOT}
        for node in nodes:
            new_parent = new_numbers[self.parents[node]]
            new_numbers[node] = tree.add_child(new_parent, self.tokens[node])
        return tree

    def path(self, node: int) -> list[int]:
        """Return the node's ancestors, starting with the first token, and then the node itself."""
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return path[::-1]
