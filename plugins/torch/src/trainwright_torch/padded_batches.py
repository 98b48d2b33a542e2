"""The general path, which runs any causal model on padded batches with transformers' own attention and cache.

It serves the models that a prefix tree would get wrong, such as those with sliding windows, soft caps, convolutions or
linear attention. Shared prefixes are computed once for every sequence, so it is slower.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import transformers

from trainwright_torch.completion import CompletionRequest, append_tokens
from trainwright_torch.memory import PassSizes

_PADDING = 0
_CHECK_SEQUENCES = ([5, 6, 7, 8, 9, 10, 11], [12, 13, 14])

ChooseTokens = Callable[[torch.Tensor], list[int | None]]
"""Takes the next-token logits of every row, and returns each row's token, or None once a row has finished."""


class PaddedModel(Protocol):
    """What this module needs to know about a `Learner`."""

    network: Any
    sizes: PassSizes
    max_positions: int
    can_pad_prompts: bool


def complete_one_batch(
    model: PaddedModel, unfinished: Sequence[CompletionRequest], is_cancelled: Callable[[], bool]
) -> None:
    """Finish the shortest requests, of which it takes as many as fit in memory and within the model's positions."""
    # Transformers runs all the prompts in one pass. Without gradients, it keeps only one layer's activations at a time.
    max_tokens = min(model.sizes.cached_tokens, 8 * model.sizes.pass_tokens)
    batch: list[CompletionRequest] = []
    longest_reply = 0
    for request in sorted(unfinished, key=lambda request: len(request.sequence)):
        reply = max(longest_reply, request.max_tokens - len(request.tokens))
        length = len(request.sequence) + reply
        fits = length <= model.max_positions and length * (len(batch) + 1) <= max_tokens
        if batch and not (fits and (model.can_pad_prompts or len(request.sequence) == len(batch[0].sequence))):
            break
        batch.append(request)
        longest_reply = reply

    def choose(logits: torch.Tensor) -> list[int | None]:
        rows = [row for row, request in enumerate(batch) if not request.finished]
        append_tokens([batch[row] for row in rows], logits[rows])
        return [None if request.finished or is_cancelled() else request.tokens[-1] for request in batch]

    _generate(model.network, [request.sequence for request in batch], longest_reply, choose)


def _generate(network: Any, prompts: Sequence[Sequence[int]], max_tokens: int, choose: ChooseTokens) -> None:
    """Extend left-padded prompts by the tokens that `choose` picks, until all have finished or reached `max_tokens`."""
    length = max(map(len, prompts))
    tokens = [[_PADDING] * (length - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    finished = False

    def force_chosen_tokens(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        nonlocal finished
        chosen = choose(logits.float())
        finished = all(token is None for token in chosen)
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(chosen)), [token or _PADDING for token in chosen]] = 0
        return forced

    def have_finished(so_far: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.full((len(so_far),), finished, device=so_far.device)

    # `generate` fills unset options in from the model's own config, which may ask for penalties or for sampling.
    suggested, network.generation_config = network.generation_config, transformers.GenerationConfig()
    try:
        network.generate(
            input_ids=torch.tensor(tokens, device=network.device),
            attention_mask=torch.tensor(mask, device=network.device),
            max_new_tokens=max_tokens,
            use_cache=True,
            pad_token_id=_PADDING,
            logits_processor=transformers.LogitsProcessorList([force_chosen_tokens]),
            stopping_criteria=transformers.StoppingCriteriaList([have_finished]),
        )
    finally:
        network.generation_config = suggested


@torch.no_grad()
def ignores_left_padding(network: Any, tolerance: float) -> bool:
    """Return whether a sequence gets the same logits alone as it gets when it is padded to share a batch."""

    def logits_of_last_row(prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        steps = []

        def choose(logits: torch.Tensor) -> list[int | None]:
            steps.append(logits[-1].clone())
            return [5] * len(prompts)

        _generate(network, prompts, 2, choose)
        return torch.stack(steps)

    alone, padded = logits_of_last_row(_CHECK_SEQUENCES[1:]), logits_of_last_row(_CHECK_SEQUENCES)
    return bool((alone - padded).norm() <= tolerance * alone.norm())


def logits_at(network: Any, sequences: Sequence[Sequence[int]], positions: Sequence[Sequence[int]]) -> torch.Tensor:
    """Return the next-token logits at each sequence's positions, one after another, in float32.

    The sequences are padded on the right, where the padding cannot affect any earlier token.
    """
    length = max(map(len, sequences))
    tokens = [[*sequence, *[_PADDING] * (length - len(sequence))] for sequence in sequences]
    mask = [[1] * len(sequence) + [0] * (length - len(sequence)) for sequence in sequences]
    inputs: dict[str, Any] = {
        "input_ids": torch.tensor(tokens, device=network.device),
        "attention_mask": torch.tensor(mask, device=network.device),
    }
    if "logits_to_keep" in inspect.signature(network.forward).parameters:  # Logits are large.
        inputs["logits_to_keep"] = length - min(min(each) for each in positions)
    logits: torch.Tensor = network(**inputs, use_cache=False).logits
    rows = [row for row, each in enumerate(positions) for _ in each]
    return logits[rows, [position - length for each in positions for position in each]].float()
