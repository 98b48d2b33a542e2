"""Converts a conversation to tokens, and sampled tokens to turns, with one of the cookbook's renderers.

Tokens are only ever appended, and the model's thinking stays in the context. A whole episode is then one training
sequence. Dropping earlier thinking would need one sequence per turn, at a cost that is quadratic in the turn count.
"""

from collections.abc import Sequence
from typing import Any, Literal

from tinker_cookbook import model_info, renderers
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.renderers.qwen3 import Qwen3Renderer
from tinker_cookbook.tokenizer_utils import get_tokenizer

from trainwright import ConfigError, InfrastructureFault, Message, Tool, Turn
from trainwright_tinker.config import TinkerConfig

_PLACEHOLDER_HISTORY: list[Any] = [{"role": "user", "content": "."}, {"role": "assistant", "content": "."}]


def load_renderer(config: TinkerConfig) -> Qwen3Renderer:
    """Load the model's tokenizer and renderer.

    Raise ConfigError if the renderer is unknown or unsupported, and InfrastructureFault if the tokenizer fails to load.
    """
    try:
        name = config.renderer or model_info.get_recommended_renderer_name(config.model)
    except (LookupError, ValueError):
        raise ConfigError(
            f"the cookbook does not know {config.model}: check outer.model, or set outer.renderer"
        ) from None
    if not name.startswith("qwen3"):
        raise ConfigError(f"outer.renderer: {name} is not supported. Use one of the cookbook's qwen3 renderers.")
    try:
        tokenizer = get_tokenizer(config.model)
    except (OSError, ValueError) as error:
        raise InfrastructureFault(
            f"could not load the tokenizer of {config.model}: {error} (check outer.model and the network)"
        ) from error
    try:
        renderer = renderers.get_renderer(name, tokenizer)
    except ValueError as error:
        raise ConfigError(f"outer.renderer: {error}") from None
    assert isinstance(renderer, Qwen3Renderer)
    return renderer


class TokenizedChat:
    """The tokens of one episode's conversation. Each turn calls `build_prompt` and then `read_reply`."""

    def __init__(self, renderer: Qwen3Renderer) -> None:
        self.stop_tokens = renderer.get_stop_sequences()
        self._renderer = renderer
        self._tokens: list[int] = []
        self._rendered_count = 0

    def build_prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """Return the tokens so far, followed by the tokens of the messages that came after the last reply."""
        rendered_count = self._rendered_count
        self._rendered_count = len(messages)
        if rendered_count == 0:
            schemas = [tool.schema()["function"] for tool in tools]
            system = self._renderer.create_conversation_prefix_with_tools(schemas, messages[0]["content"])
            return self._render([*system, *messages[1:]])
        # The message at `rendered_count` is the last reply, whose sampled tokens are already stored.
        return [*self._tokens, *self._render_continuation(messages[rendered_count + 1 :])]

    def read_reply(self, prompt: Sequence[int], sampled: TokensWithLogprobs, *, limited_by_context: bool) -> Turn:
        """Add a sampled reply to the conversation, and return it as a turn, whose calls the engine will parse.

        `limited_by_context` means that the reply's token limit came from the remaining context, not from `max_tokens`.
        """
        self._tokens = [*prompt, *sampled.tokens]
        has_stop_token = self._ends_with_stop_token(sampled.tokens)
        is_complete = has_stop_token or sampled.stop_reason == "stop"
        text = self._decode(sampled.tokens[:-1] if has_stop_token else sampled.tokens)
        thinking, text = self._split_thinking(prompt, text)
        stop_reason: Literal["stop", "context", "length"] = "stop"
        if not is_complete:
            stop_reason = "context" if limited_by_context else "length"
        return Turn(
            text=text,
            stop_reason=stop_reason,
            prompt_ids=tuple(prompt),
            sampled_ids=tuple(sampled.tokens),
            logprobs=tuple(sampled.logprobs),
            echo={"reasoning_content": thinking} if thinking else {},
        )

    def _render_continuation(self, messages: Sequence[Message]) -> list[int]:
        """Render messages that follow a reply.

        A renderer handles only whole conversations, so this renders a placeholder history first and then removes it.
        """
        tokens = self._render([*_PLACEHOLDER_HISTORY, *messages])
        stop_positions = [position for position, token in enumerate(tokens) if token in self.stop_tokens]
        placeholder_stop = stop_positions[len(_PLACEHOLDER_HISTORY) - 1]
        if self._ends_with_stop_token(self._tokens):
            return tokens[placeholder_stop + 1 :]
        # The last reply has no stop token of its own, so the placeholder's stop token closes it.
        return tokens[placeholder_stop:]

    def _split_thinking(self, prompt: Sequence[int], reply: str) -> tuple[str, str]:
        """Return a reply's thinking and the text after it."""
        # A closing tag counts only if thinking was opened. Otherwise the tag may be part of a file that is written.
        if not (reply.startswith("<think>") or self._decode(prompt[-4:]).endswith("<think>\n")):
            return "", reply
        thinking, _, text = reply.removeprefix("<think>").partition("</think>")
        return thinking.strip(), text

    def _ends_with_stop_token(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and tokens[-1] in self.stop_tokens

    def _render(self, messages: Sequence[Any]) -> list[int]:
        return self._renderer.build_generation_prompt(list(messages)).to_ints()

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._renderer.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
