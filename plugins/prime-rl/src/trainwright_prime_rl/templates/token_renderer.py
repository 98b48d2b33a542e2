"""Lets prime-rl's `sft` command train on samples that are already tokenised.

prime-rl accepts only a renderer that was written for one model family, and has none for many small models. Its
renderers also rewrite earlier turns, which the evaluation does not. This module is therefore installed as
`sitecustomize` for the trainer's process, where it takes the place of the renderer that `sft.toml` names.
"""

from collections.abc import Sequence
from typing import Any

try:
    from renderers.base import RENDERER_REGISTRY, RenderedTokens
except ImportError as error:
    # Python would ignore an ordinary exception in `sitecustomize`, and prime-rl would use its own renderer.
    raise SystemExit(f"ImportError: {error}") from error


class TokenRenderer:
    """Returns the tokens that a sample's only message holds."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._end: int = tokenizer.eos_token_id

    def render(self, messages: Sequence[dict[str, Any]], *, tools: Any = None) -> Any:
        (message,) = messages
        tokens = [*message["tokens"], *[self._end] * message["padding"]]
        is_sampled = [False] * len(tokens)
        for start, end in message["replies"]:
            is_sampled[start:end] = [True] * (end - start)
        return RenderedTokens(token_ids=tokens, message_indices=[0] * len(tokens), sampled_mask=is_sampled)

    def get_stop_token_ids(self) -> list[int]:
        return [self._end]


# The config's schema allows only the names of the built-in renderers.
RENDERER_REGISTRY["qwen3"] = TokenRenderer
