"""Restricts a completion to a list of token sequences."""

from collections import defaultdict
from collections.abc import Iterable, Sequence


class TokenChoices:
    """The token sequences that a completion may be. Each ends with a stop token, so none is a prefix of another."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._next_tokens: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self.longest = 0
        for sequence in sequences:
            self.longest = max(self.longest, len(sequence))
            for length, token in enumerate(sequence):
                self._next_tokens[tuple(sequence[:length])].add(token)

    def next_tokens(self, prefix: Sequence[int]) -> list[int]:
        """Return the tokens that may follow the start of a choice."""
        return sorted(self._next_tokens[tuple(prefix)])
