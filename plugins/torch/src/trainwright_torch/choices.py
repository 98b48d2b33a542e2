"""Restricts a completion to a list of token sequences."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch


class TokenChoices:
    """The token sequences that a completion may be. Each ends with a stop token, so none is a prefix of another."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._next_tokens: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self.longest = 0
        for sequence in sequences:
            self.longest = max(self.longest, len(sequence))
            for length, token in enumerate(sequence):
                self._next_tokens[tuple(sequence[:length])].add(token)

    def restrict(self, logits: torch.Tensor, prefix: Sequence[int]) -> None:
        """Set the logit of every token that cannot follow this start of a choice to minus infinity, in place."""
        allowed = sorted(self._next_tokens[tuple(prefix)])
        kept = logits[allowed]
        logits.fill_(-torch.inf)
        logits[allowed] = kept
