"""A conversation as tokens, under one of the cookbook's renderers.

Tokens are only appended, thinking included. An episode is then one sequence to train on, where a renderer that drops
earlier thinking would make one for each turn, at a cost that grows with the square of their number.
"""

from collections.abc import Sequence
from typing import Any

from tinker_cookbook import model_info, renderers
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.renderers.qwen3 import Qwen3Renderer
from tinker_cookbook.renderers.qwen3_5 import Qwen3_5Renderer
from tinker_cookbook.tokenizer_utils import get_tokenizer

from trainwright import ConfigError, InfrastructureFault, Message, Tool, ToolCall, Turn
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.xml_calls import read_calls

_STAND_IN: list[Any] = [{"role": "user", "content": "."}, {"role": "assistant", "content": "."}]


def load_renderer(config: TinkerConfig) -> Qwen3Renderer:
    try:
        name = config.renderer or model_info.get_recommended_renderer_name(config.model)
    except (LookupError, ValueError):
        raise ConfigError(
            f"the cookbook does not know {config.model}: check outer.model, or set outer.renderer"
        ) from None
    if not name.startswith("qwen3"):
        raise ConfigError(f"outer.renderer: {name} is not supported, only the cookbook's qwen3 renderers are")
    try:
        tokenizer = get_tokenizer(config.model)
    except (OSError, ValueError) as error:
        raise InfrastructureFault(f"could not get the tokenizer of {config.model}: {error}") from error
    try:
        renderer = renderers.get_renderer(name, tokenizer)
    except ValueError as error:
        raise ConfigError(f"outer.renderer: {error}") from None
    assert isinstance(renderer, Qwen3Renderer)
    return renderer


class Chat:
    def __init__(self, renderer: Qwen3Renderer) -> None:
        self._renderer, self.stop = renderer, renderer.get_stop_sequences()
        self._tokens: list[int] = []
        self._seen = 0

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """The tokens so far, and those of the messages that came after the last reply."""
        seen, self._seen = self._seen, len(messages)
        if not seen:
            schemas = [tool.schema()["function"] for tool in tools]
            system = self._renderer.create_conversation_prefix_with_tools(schemas, messages[0]["content"])
            return self._render([*system, *messages[1:]])
        added = self._render([*_STAND_IN, *messages[seen + 1 :]])
        ends = [place for place, token in enumerate(added) if token in self.stop]
        # The stand-in's end token serves where the reply came without its own.
        closed = bool(self._tokens) and self._tokens[-1] in self.stop
        return [*self._tokens, *added[ends[len(_STAND_IN) - 1] + closed :]]

    def read(self, prompt: Sequence[int], sampled: TokensWithLogprobs, *, full: bool) -> Turn:
        """The turn that a reply makes. `full` says that the context, not the token limit, bounded it."""
        self._tokens = [*prompt, *sampled.tokens]
        closed = bool(sampled.tokens) and sampled.tokens[-1] in self.stop
        stopped = closed or sampled.stop_reason == "stop"
        text, thinking = self._decode(sampled.tokens[:-1] if closed else sampled.tokens), ""
        # Only where thinking was opened does its closing tag end anything. Elsewhere it may be part of a file.
        if text.startswith("<think>") or self._decode(prompt[-4:]).endswith("<think>\n"):
            thinking, _, text = text.removeprefix("<think>").partition("</think>")
        calls: tuple[ToolCall, ...] = ()
        if stopped and isinstance(self._renderer, Qwen3_5Renderer):  # The engine reads Qwen3's JSON form itself.
            text, calls = read_calls(text)
        return Turn(
            text=text,
            calls=calls,
            stop_reason="stop" if stopped else "context" if full else "length",
            prompt_ids=tuple(prompt),
            sampled_ids=tuple(sampled.tokens),
            logprobs=tuple(sampled.logprobs),
            echo={"reasoning_content": thinking.strip()} if thinking.strip() else {},
        )

    def _render(self, messages: Sequence[Any]) -> list[int]:
        return self._renderer.build_generation_prompt(list(messages)).to_ints()

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._renderer.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
