"""A fake chat completions endpoint. It answers from a list, and checks its requests as strictly as OpenRouter does."""

import json
import threading
import time

from loopback import LoopbackServer

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.01}


def reply(*calls, content=None, finish="stop", usage=USAGE, **fields):
    """Build a successful response. Each call is `(name, arguments)`, and the arguments are sent unchanged."""
    tool_calls = [
        {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls or None, **fields}
    return 200, {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}, {}


def failure(status, message, **headers):
    """Build an error response in OpenRouter's format."""
    return status, {"error": {"code": status, "message": message}}, headers


class ChatServer(LoopbackServer):
    """Answers each request with the next entry of `replies`, and with "Done." once the list is empty.

    An entry is `(status, body, headers)`, "drop" to close the connection, or "hang" to keep it open without answering.
    `requests`, `headers` and `times` record the body, the headers and the arrival time of each request.
    """

    def __init__(self):
        super().__init__()
        self.url += "/v1"
        self.replies = []
        self.requests = []
        self.headers = []
        self.times = []
        self._closing = threading.Event()

    def __exit__(self, *exception):
        self._closing.set()
        super().__exit__(*exception)

    def handle(self, request):
        self.requests.append(request.body)
        self.headers.append(request.headers)
        self.times.append(time.monotonic())
        if problem := _find_history_problem(request.body["messages"]):
            return failure(400, problem)
        response = self.replies.pop(0) if self.replies else reply(content="Done.")
        if response == "hang":
            self._closing.wait(30)
        if response in ("drop", "hang"):
            return None
        return response


def _find_history_problem(messages):
    """Return the reason why OpenRouter would reject these messages, or None if it would accept them."""
    unanswered_ids = []
    for message in messages:
        if message["role"] == "tool" and unanswered_ids and unanswered_ids[0] == message["tool_call_id"]:
            unanswered_ids.pop(0)
        elif unanswered_ids or message["role"] == "tool":
            return "tool calls and their results do not match"
        for call in message.get("tool_calls") or ():
            unanswered_ids.append(call["id"])
            if not _is_json_object(call["function"]["arguments"]):
                return "the history has invalid arguments"
    return "a tool call has no result" if unanswered_ids else None


def _is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, TypeError):
        return False
