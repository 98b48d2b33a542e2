"""Reads conversations in the formats of OpenAI, Anthropic and ShareGPT."""

from typing import Any, NamedTuple

from trainwright_dataset.columns import MISSING, find_field
from trainwright_dataset.values import as_text, parse_embedded_json

Message = dict[str, str]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_TEXT_PART_TYPES = (None, "text", "input_text", "output_text")


class UnsupportedConversation(ValueError):
    """Raised for a conversation that is more than text. The message completes "conversations with ..."."""


class Exchange(NamedTuple):
    """A conversation, divided at the user's last turn."""

    earlier: tuple[Message, ...]
    prompt: str
    reply: str


def as_turns(value: Any) -> list[dict[str, Any]] | None:
    """Return the turns of a value that is a conversation, or that holds one as JSON text. Otherwise return None."""
    value = parse_embedded_json(value)
    if isinstance(value, list) and value and all(map(_is_turn, value)):
        return value
    return None


def read_messages(turns: list[dict[str, Any]], system_prompt: str = "") -> list[Message]:
    """Return turns as messages with a standard `role` and a text `content`. Raises UnsupportedConversation."""
    messages = [_read_message(turn) for turn in turns]
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return [message for message in messages if message["content"] or message["role"] != "system"]


def last_exchange(messages: list[Message]) -> Exchange:
    """Divide a conversation at the user's last turn. The prompt or the reply is empty if there is none."""
    user_turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not user_turns:
        return Exchange((), "", reply_of(messages))
    last = user_turns[-1]
    following = messages[last + 1 :]
    instructions = [message for message in following if message["role"] == "system"]
    return Exchange((*instructions, *messages[:last]), messages[last]["content"], reply_of(following))


def without_unanswered_turns(messages: list[Message]) -> list[Message]:
    """Return a conversation up to the assistant's last turn, or all of it if the assistant never answers the user."""
    roles = [message["role"] for message in messages]
    answered = [index for index, role in enumerate(roles) if role == "assistant" and "user" in roles[:index]]
    if answered and "user" in roles[answered[-1] :]:
        return messages[: answered[-1] + 1]
    return messages


def reply_of(messages: list[Message]) -> str:
    """Join what the assistant says in these messages."""
    return "\n\n".join(message["content"] for message in messages if message["role"] == "assistant").strip()


def _field(turn: dict[str, Any], *names: str) -> Any:
    values = (find_field(turn, name) for name in names)
    return next((value for value in values if value is not MISSING and value is not None), None)


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(_field(value, "role", "from"), str):
        return False
    return any(find_field(value, name) is not MISSING for name in ("content", "value", "tool_calls", "function_call"))


def _read_message(turn: dict[str, Any]) -> Message:
    role = as_text(_field(turn, "role", "from")).lower()
    if role in _TOOL_ROLES or turn.get("tool_calls") or turn.get("function_call"):
        raise UnsupportedConversation("tool calls")
    if role not in _ROLES:
        raise UnsupportedConversation("a role other than system, user and assistant")
    content = _field(turn, "content", "value")
    if isinstance(content, list):
        content = "\n".join(map(_text_of_part, content))
    return {"role": _ROLES[role], "content": as_text(content)}


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    if part.get("type") not in _TEXT_PART_TYPES or "text" not in part:
        raise UnsupportedConversation("content that is not text, such as an image")
    return as_text(part["text"])
