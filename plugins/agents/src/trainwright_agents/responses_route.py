"""Translates to and from OpenAI's Responses route, so that the rest of the agent deals only in chat completions.

Values typed as `Any` here are unvalidated JSON from the endpoint.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from trainwright import Message, Tool

REASONING_ITEMS = "reasoning_items"
"""The field of an assistant's message that keeps the encrypted reasoning, which the next request must include."""


def responses_request(messages: Sequence[Message], tools: Sequence[Tool]) -> dict[str, Any]:
    """Return the conversation and the tools as fields of a request. The endpoint is asked to store nothing."""
    request: dict[str, Any] = {
        "input": [item for message in messages for item in _items_of(message)],
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }
    if tools:
        # In strict mode, which is this route's default, a tool could have no optional parameters.
        request["tools"] = [{"type": "function", **tool.schema()["function"], "strict": False} for tool in tools]
    return request


def _items_of(message: Message) -> Iterator[dict[str, Any]]:
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        return
    calls = message.get("tool_calls", ())
    if message["content"] or calls:  # Reasoning that led to nothing is refused.
        yield from message.get(REASONING_ITEMS, ())
    if message["content"]:
        yield {"role": message["role"], "content": message["content"]}
    for call in calls:
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def as_chat_completion(body: dict[str, Any]) -> dict[str, Any]:
    """Return a response in the form of a chat completion. An error is returned as it is."""
    completion = dict(body)
    if not isinstance(body.get("output"), list):
        return completion
    parts, calls, reasoning = [], [], []
    for item in body["output"]:
        match item:
            case {"type": "message", "content": list(content)}:
                parts += content
            case {"type": "function_call"}:
                calls.append({"id": item.get("call_id"), "function": item})
            case {"type": "reasoning"}:
                reasoning.append(item)
    message = {"content": parts, "tool_calls": calls, REASONING_ITEMS: reasoning}
    finish_reason = {"incomplete": "length", "failed": "error"}.get(str(body.get("status")), "stop")
    return completion | {"choices": [{"message": message, "finish_reason": finish_reason}]}
