"""A request for one completion, and how its next token is drawn from the model's logits."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from trainwright_torch.choices import TokenChoices

_BUCKET_SIZE = 256


class DivergenceError(ArithmeticError):
    """The model's logits, loss or gradient are NaN or infinite."""


@dataclass(eq=False)
class CompletionRequest:
    """One completion to sample. The sampler fills in `tokens` and `logprobs`. A temperature of 0 is greedy."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    stop_tokens: frozenset[int]
    rng: random.Random = field(default_factory=random.Random)
    """Each request has its own generator, so its tokens do not depend on the other requests in its batch."""
    choices: TokenChoices | None = None
    """If this is set, the completion is one of these token sequences."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        """Whether the completion has reached a stop token or its length limit."""
        stopped = bool(self.tokens) and self.tokens[-1] in self.stop_tokens
        return stopped or len(self.tokens) >= self.max_tokens

    @property
    def sequence(self) -> list[int]:
        """The prompt, followed by the tokens that have been sampled so far."""
        return [*self.prompt, *self.tokens]


def append_tokens(requests: Sequence[CompletionRequest], logits: torch.Tensor) -> None:
    """Draw a token for each request from its row of `logits`, and append the token and its log-probability.

    This overwrites `logits`, which must be float32. Raises DivergenceError if they are not finite.
    """
    for row, request in zip(logits, requests, strict=True):
        if request.choices:
            request.choices.restrict(row, request.tokens)
    if any(request.temperature not in (0, 1) for request in requests):
        logits /= logits.new_tensor([[request.temperature or 1.0] for request in requests])
    probabilities = torch.softmax(logits, -1, out=logits)
    # One NaN or overflowing logit makes its whole row NaN, so checking the first column is enough.
    if probabilities[:, 0].isnan().any():
        raise DivergenceError("the model's logits are NaN or infinite")

    tokens = _pick_tokens(requests, probabilities)
    logprobs = probabilities.gather(1, tokens[:, None])[:, 0].log()
    for request, token, logprob in zip(requests, tokens.tolist(), logprobs.tolist(), strict=True):
        request.tokens.append(token)
        request.logprobs.append(logprob)


def _pick_tokens(requests: Sequence[CompletionRequest], probabilities: torch.Tensor) -> torch.Tensor:
    """Pick a bucket of the vocabulary and then a token in it, since scanning a whole row token by token is slow."""
    if padding := -probabilities.shape[1] % _BUCKET_SIZE:
        probabilities = functional.pad(probabilities, (0, padding))
    buckets = probabilities.unflatten(1, (-1, _BUCKET_SIZE))
    is_greedy = torch.tensor([request.temperature == 0 for request in requests], device=buckets.device)
    # Zero is excluded from the draws, because it would select the first entry even if that had no probability.
    draws = buckets.new_tensor([[1 - request.rng.random(), 1 - request.rng.random()] for request in requests])

    bucket = _draw(buckets.sum(-1), draws[:, :1])
    if any(request.temperature == 0 for request in requests):
        bucket = torch.where(is_greedy, buckets.amax(-1).argmax(-1), bucket)
    in_bucket = buckets[torch.arange(len(buckets), device=buckets.device), bucket]
    return bucket * _BUCKET_SIZE + torch.where(is_greedy, in_bucket.argmax(-1), _draw(in_bucket, draws[:, 1:]))


def _draw(weights: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Return an index for each row, in proportion to its weights, by inverse transform sampling."""
    # A GPU rounds each partial sum in its own way, so the sums can fall, or rise at an entry that has no weight.
    cumulative = weights.cumsum(-1).masked_fill_(weights == 0, 0).cummax(-1).values
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
