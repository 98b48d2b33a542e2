"""A model's chat template, with the corrections that it needs in order to be trained and scored.

Each correction is a few lines of Jinja around the model's own template, so an exported model can carry the result.
"""

import datetime
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from trainwright.errors import InfrastructureFault
from trainwright.rollout.messages import Message
from trainwright.rollout.tools import Parameter, Tool

PLACEHOLDER = "\ue000reply\ue000"
"""Stands for a reply. No template writes these characters itself."""
_QUESTION = {"role": "user", "content": "\ue000question\ue000"}
_SYSTEM = {"role": "system", "content": "\ue000system\ue000"}
_REPLY = {"role": "assistant", "content": PLACEHOLDER}
_TOOL = Tool("look_up", "Look a word up.", (Parameter("word", "str"),))

_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role != 'system' %}{{ message.role | capitalize }}:\n{% endif %}{{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_SYSTEM_IN_FIRST_TURN = (
    "{% if messages | length > 1 and messages[0].role == 'system' %}"
    "{% set joined = [messages[0].content, messages[1].content] | select | join('\\n\\n') %}"
    "{% set messages = [dict(messages[1], content=joined)] + messages[2:] %}"
    "{% endif %}"
)
_FIXED_DAY = datetime.datetime(2025, 1, 1, 12)
_DATE_CODES = [*"aAbBdHIjmMpSuUwWyYzZ", "-d", "-m", "e", "F", "T", "D", "c", "x", "X"]
_OPEN_THINKING = {
    r"<((?:\w+:)?(?:think|thinking|thought|reasoning))>\s*": "\n</\\1>\n\n",
    r"\[THINK\]\s*": "[/THINK]",
    r"<\|START_THINKING\|>\s*": "<|END_THINKING|>",
}
"""How a prompt that leaves a thinking block open ends, and the text that closes the block."""


class ChatTemplate:
    """Renders conversations for a Hugging Face tokenizer. Get one with `of`.

    Raises InfrastructureFault if the tokenizer's template cannot render even a question and its reply.
    """

    @staticmethod
    def of(tokenizer: Any) -> "ChatTemplate":
        """Return a tokenizer's corrected template. The work of correcting it is not repeated for each conversation."""
        return _cached_template(tokenizer, str(tokenizer.chat_template))

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.fixes: dict[str, str] = {}
        """The name of each correction that was made, with a sentence that describes it."""
        self.sources = self._load_sources()
        """The Jinja source under "default", and under "tool_use" if the model has another for use with tools."""
        self._fix_date()
        self._fix_system_prompt()
        self._fix_thinking()
        self.end_token: int = tokenizer.eos_token_id
        """The token with which the model should end a reply."""
        self.end_text = ""
        """The text that follows a reply, if the template ends a turn without a token of its own."""
        self.stop_tokens: set[int] = set()
        """Every token with which the template ends a reply."""
        self._find_end_of_turn()
        self.call_end_token = self._find_end_of_calls()
        """The token with which the model should end a reply that calls tools."""
        self.stop_tokens.add(self.call_end_token)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, for_reply: bool = True) -> str:
        """Return a conversation as text, which with `for_reply` ends where the model starts to write.

        Raises InfrastructureFault if the template refuses the conversation.
        """
        try:
            text = self.tokenizer.apply_chat_template(
                [_with_parsed_arguments(message) for message in messages],
                tools=[tool.schema() for tool in tools] or None,
                chat_template=self.sources.get("tool_use" if tools else "default", self.sources["default"]),
                tokenize=False,
                add_generation_prompt=for_reply,
                enable_thinking=False,
            )
        except Exception as error:
            raise InfrastructureFault(f"the model's chat template failed: {type(error).__name__}: {error}") from error
        return str(text)

    def text_after_calls(self, message: Message, later: Sequence[Message], tools: Sequence[Tool]) -> str:
        """Return what follows the last argument of an assistant's calls, or "" if the template does not write calls."""
        calls = [
            {**call, "function": {**call["function"], "arguments": json.dumps({"word": PLACEHOLDER})}}
            for call in message["tool_calls"]
        ]
        messages: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *later]
        _, found, after = self.render(messages, tools, for_reply=bool(later)).rpartition(PLACEHOLDER)
        return after if found else ""

    def _special_tokens_in(self, text: str) -> list[int]:
        """Return the tokens of a text that were added to the vocabulary as markers, and are not just white space."""
        markers = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.content.strip()}
        return [token for token in self.tokenizer.encode(text, add_special_tokens=False) if token in markers]

    def _load_sources(self) -> dict[str, str]:
        written = self.tokenizer.chat_template
        if not written:
            self.fixes["plain_template"] = "It has no chat template, so it gets a plain one."
            starts_with_bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
            return {"default": ("{{ bos_token }}" if starts_with_bos else "") + _PLAIN_TEMPLATE}
        if isinstance(written, str):
            return {"default": written}
        default = written.get("default") or next(iter(written.values()))
        return {"default": default} | {name: source for name, source in written.items() if name == "tool_use"}

    def _wrap(self, name: str, description: str, before: str = "", after: str = "") -> None:
        self.fixes[name] = description
        for key, source in self.sources.items():
            # Jinja drops one newline after a tag and at the end of a template, which must not change the output.
            self.sources[key] = f"{before}\n{source}" if before else source.removesuffix("\n") + after

    def _fix_date(self) -> None:
        if any("strftime_now" in source for source in self.sources.values()):
            codes = "".join(f" | replace('%{code}', '{_FIXED_DAY.strftime('%' + code)}')" for code in _DATE_CODES)
            macro = "{% macro strftime_now(format) %}{{ format" + codes + " }}{% endmacro %}"
            self._wrap("fixed_date", f"Its template prints the date, which is fixed at {_FIXED_DAY:%Y-%m-%d}.", macro)

    def _fix_system_prompt(self) -> None:
        shows_system = self._shows(_SYSTEM, [_SYSTEM, _QUESTION])
        if shows_system and self._shows(_QUESTION, [_SYSTEM, _QUESTION], [_TOOL]):
            shows_system = self._shows(_SYSTEM, [_SYSTEM, _QUESTION], [_TOOL])
        if not shows_system:
            description = "Its template has no place for a system prompt, so that text starts the first user turn."
            self._wrap("system_in_first_turn", description, before=_SYSTEM_IN_FIRST_TURN)
        prompt = self.render([_SYSTEM, _QUESTION])
        if _SYSTEM["content"] not in prompt or _QUESTION["content"] not in prompt:
            raise InfrastructureFault("the model's chat template leaves out the text of the system prompt or question")

    def _shows(self, message: Message, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> bool:
        try:
            return str(message["content"]) in self.render(messages, tools)
        except InfrastructureFault:
            return False

    def _fix_thinking(self) -> None:
        """Make the prompt end where the answer starts, for a template that ignores `enable_thinking`."""
        prompt = self.render([_SYSTEM, _QUESTION])
        before_reply = self.render([_SYSTEM, _QUESTION, _REPLY], for_reply=False).partition(PLACEHOLDER)[0]
        missing = before_reply.removeprefix(prompt) if before_reply.startswith(prompt) else ""
        if not missing.strip() or prompt == self.render([_SYSTEM, _QUESTION], for_reply=False):
            endings = ((re.search(f"{ending}\\Z", prompt), closing) for ending, closing in _OPEN_THINKING.items())
            missing = next((match.expand(closing) for match, closing in endings if match), "")
        if missing:
            description = f"Its template lets it think first, so each prompt ends with {missing!r}."
            after = "{% if add_generation_prompt %}{{ " + json.dumps(missing, ensure_ascii=False) + " }}{% endif %}"
            self._wrap("no_thinking", description, after=after)

    def _find_end_of_turn(self) -> None:
        after_last = self.render([_SYSTEM, _QUESTION, _REPLY], for_reply=False).partition(PLACEHOLDER)[2]
        after_earlier = self.render([_SYSTEM, _QUESTION, _REPLY, _QUESTION]).partition(PLACEHOLDER)[2]
        between_turns = after_earlier.partition(_QUESTION["content"])[0]
        ending = after_last if after_last.strip() else between_turns
        # Some templates end the last turn with another token than the earlier turns. A model may write either.
        markers = [token for token in map(self._leading_marker, (ending, between_turns)) if token is not None]
        if own := [token for token in markers if token != self.end_token]:
            name = self.tokenizer.convert_ids_to_tokens(own[0])
            self.fixes["end_of_turn"] = f"Its template ends a turn with {name}, so a reply stops there and at eos."
        self.stop_tokens.update(markers)
        if markers:
            self.end_token = markers[0]
        elif ending.strip():
            self.end_text = ending.rstrip()
            self.fixes["end_text"] = f"Its template ends a turn with the text {self.end_text!r}, so a reply ends there."
        if self.end_token is None:
            raise InfrastructureFault("the model has no token that ends a turn: set eos_token in tokenizer_config.json")

    def _leading_marker(self, text: str) -> int | None:
        tokens = self._special_tokens_in(text)
        is_first = tokens and text.lstrip().startswith(self.tokenizer.convert_ids_to_tokens(tokens[0]).lstrip())
        return tokens[0] if is_first else None

    def _find_end_of_calls(self) -> int:
        call = {"id": "call_0_0", "type": "function", "function": {"name": _TOOL.name}}
        try:
            after = self.text_after_calls({"tool_calls": [call]}, (), [_TOOL])
        except InfrastructureFault:
            return self.end_token
        tokens = self._special_tokens_in(after)
        # A template that does not end such a turn as usual ends it with a marker that asks for the tool's reply.
        if not tokens or self.stop_tokens.intersection(tokens):
            return self.end_token
        name = self.tokenizer.convert_ids_to_tokens(tokens[-1])
        return tokens[-1] if re.search("response|eom", name) else self.end_token


@functools.lru_cache(maxsize=4)
def _cached_template(tokenizer: Any, source: str) -> ChatTemplate:
    """`source` is only part of the cache's key, because a tokenizer's template can be replaced."""
    return ChatTemplate(tokenizer)


def _with_parsed_arguments(message: Message) -> Message:
    """Convert a message for a chat template, which takes a call's arguments as an object and not as JSON text."""
    calls: list[dict[str, Any]] = [
        {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
