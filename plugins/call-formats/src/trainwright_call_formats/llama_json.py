"""The format of Llama 3.1 to 3.3, in which the whole reply is one JSON object."""

import json
import re
from collections.abc import Sequence

from trainwright import CallFormat, ParsedReply, Tool, ToolCall, parse_call

_PYTHON_TAG = "<|python_tag|>"
_START_OF_A_CALL = re.compile(r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]+"\s*,\s*"parameters"\s*:')


class LlamaJson(CallFormat):
    """`{"name": "lookup", "parameters": {"place": "shelf"}}`. Llama's template allows only one call in a turn."""

    name = "llama_json"

    def write(self, calls: Sequence[ToolCall]) -> str:
        objects = [{"name": call.name, "parameters": dict(call.arguments)} for call in calls]
        return "; ".join(json.dumps(each, ensure_ascii=False) for each in objects)

    def parse(self, reply: str, tools: Sequence[Tool]) -> ParsedReply:
        body = reply.strip().removeprefix(_PYTHON_TAG).lstrip()
        # No tag marks a call, so any other JSON is the model's answer.
        if not _START_OF_A_CALL.match(body):
            return ParsedReply(reply)
        try:
            data, _ = json.JSONDecoder().raw_decode(body)
        except (ValueError, RecursionError):
            return ParsedReply("", (self.unreadable('a tool call is JSON: {"name": ..., "parameters": {...}}'),))
        return ParsedReply("", (parse_call(str(data["name"]), data["parameters"]),))
