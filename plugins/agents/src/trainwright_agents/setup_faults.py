"""Recognises an endpoint that answers without an error although it is set up wrongly.

Such an endpoint makes a capable agent look idle or forgetful. That is an infrastructure fault, and earns no reward.
"""

import re
from collections.abc import Sequence

from trainwright import InfrastructureFault, Message, Tool, Turn

_SMALLEST_CUT_CONTEXT = 1500
_MOST_CHARACTERS_A_TOKEN = 8
_FEWEST_CHARACTERS_A_TOKEN = 2.5
_NOTICEABLE_GROWTH = 1000
_USUAL_CONTEXTS = [2**power - spare for power in range(11, 16) for spare in (0, 1)]
_MOST_TOKENS_OF_AN_EMPTY_REPLY = 16
_BEFORE_A_CALLED_NAME = (
    r"""["']name["']\s*:\s*["']|[<\[][^<>\n]*(?:call|function|invoke|tool)[^<>\n]*?[>\]=.]+[\s"\[]*"""
)
"""Formats differ, but each puts the tool's name under a "name" key, or in or right after a tag."""
_USE_A_PARSER = (
    "Start the server with a tool-call parser for this model (in vLLM, --enable-auto-tool-choice and "
    '--tool-call-parser), or set agent.dialect = "compact"'
)


class ContextWatch:
    """Compares the prompt tokens that an endpoint counts with the text that it was sent, over one conversation."""

    def __init__(self) -> None:
        self._most_tokens = 0
        self._characters_then = 0

    def check(self, messages: Sequence[Message], tokens: int) -> None:
        """Raise InfrastructureFault if the count shows that the endpoint dropped part of the conversation."""
        characters = sum(map(_visible_characters, messages))
        growth = characters - self._characters_then
        # A smaller count is more likely a placeholder than a context size.
        is_credible = tokens >= _SMALLEST_CUT_CONTEXT and characters > _FEWEST_CHARACTERS_A_TOKEN * tokens
        has_stopped_growing = tokens <= self._most_tokens and growth > _NOTICEABLE_GROWTH
        is_too_low = is_credible and (has_stopped_growing or characters > _MOST_CHARACTERS_A_TOKEN * tokens)
        is_stuck_at_a_limit = tokens == self._most_tokens and tokens in _USUAL_CONTEXTS and growth > 0
        if is_too_low or is_stuck_at_a_limit:
            raise InfrastructureFault(
                f"the endpoint counted only {tokens} tokens in a conversation of {characters} characters, so it is "
                "silently cutting the context. In Ollama, raise OLLAMA_CONTEXT_LENGTH or the model's num_ctx. If the "
                "endpoint only counts tokens in an unusual way, set agent.check_context = false"
            )
        if tokens > self._most_tokens:
            self._most_tokens, self._characters_then = tokens, characters


class ToolsWatch:
    """Finds out whether an endpoint shows the model its tools, if the model has called none in two turns.

    The test is to send the latest prompt again without the tools. If it has as many tokens, the tools were dropped.
    """

    def __init__(self) -> None:
        self._counts: list[int] = []
        self._latest_prompt: Sequence[Message] = ()

    def record(self, messages: Sequence[Message], tokens: int) -> None:
        """Note how many tokens the endpoint counted in the prompt of one turn."""
        self._counts.append(tokens)
        self._latest_prompt = list(messages)

    def prompt_to_repeat(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Return the prompt to send without tools, or nothing if the test is needless or could show nothing."""
        counts_are_real = len(self._counts) == 2 and 0 < self._counts[0] < self._counts[1]
        return self._latest_prompt if counts_are_real and not _has_calls(messages) else ()

    def check(self, tokens_without_tools: int) -> None:
        """Raise InfrastructureFault if the tools added nothing to the prompt."""
        if tokens_without_tools == self._counts[-1]:
            raise InfrastructureFault(
                f"the endpoint counts {tokens_without_tools} tokens with and without the tools, so it is silently "
                f"dropping them. {_USE_A_PARSER}. If the endpoint only counts tokens in an unusual way, set "
                "agent.check_context = false"
            )


def _has_calls(messages: Sequence[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def _visible_characters(message: Message) -> int:
    """Count a message's characters, without the reasoning that a template may drop, and without runs of one symbol."""
    text = str(message["content"]).rpartition("</think>")[2]
    text += "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
    return len(re.sub(r"(\W)\1+", r"\1", text))


def check_first_reply(turn: Turn, output_tokens: int) -> None:
    """Raise InfrastructureFault if the agent's first turn was lost. The endpoint counted the `output_tokens`."""
    if turn.stop_reason == "context":
        raise InfrastructureFault(
            "the endpoint's context is too short for the instructions and one reply. "
            "Raise the server's context length, lower agent.max_tokens, or set agent.brief = true"
        )
    is_empty = not (turn.text.strip() or turn.calls or turn.echo) and turn.stop_reason == "stop"
    if is_empty and output_tokens > _MOST_TOKENS_OF_AN_EMPTY_REPLY:
        raise InfrastructureFault(f"the model wrote {output_tokens} tokens, but the reply is empty. {_USE_A_PARSER}")


def check_calls_arrive(turns: Sequence[Turn], messages: Sequence[Message], tools: Sequence[Tool]) -> None:
    """Raise InfrastructureFault if no call has ever been made, and the model's `turns` show that it is not idle."""
    if not turns or not tools or _has_calls(messages):
        return
    names = "|".join(re.escape(tool.name) for tool in tools)
    written_call = re.compile(f"(?:{_BEFORE_A_CALLED_NAME})(?:{names})\\b", re.IGNORECASE)
    last = turns[-1]
    if written_call.search(last.text):
        raise InfrastructureFault(f"the endpoint left a tool call in the reply's text, unparsed. {_USE_A_PARSER}")
    reasoning = " ".join(value for value in last.echo.values() if isinstance(value, str))
    if not last.text.strip() and last.stop_reason == "stop" and written_call.search(reasoning):
        raise InfrastructureFault(
            "the endpoint left a tool call in the model's reasoning, and the reply is empty. "
            "Check that the server's reasoning parser fits this model"
        )
    if len(turns) > 1 and all(turn.stop_reason == "length" and not turn.text.strip() for turn in turns):
        raise InfrastructureFault(
            "every reply reached the token limit before the model had written anything but reasoning. "
            "Raise agent.max_tokens, or the server's own limit"
        )
