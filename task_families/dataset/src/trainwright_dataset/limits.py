"""Derives a task's limits on turns, reply length and context from its rows."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from trainwright import ConfigError
from trainwright_dataset.config import DatasetConfig
from trainwright_dataset.splits import Splits

MAX_REPLY_TOKENS = 65_536
MAX_CONTEXT_TOKENS = 1_048_576
_SHORT_REPLY_BYTES = 256
_MIN_NUMERIC_REPLY_TOKENS = 32
_MIN_WORKED_REPLY_TOKENS = 256
_TOKENS_PER_MESSAGE = 8
_TEMPLATE_TOKENS = 128
_TOKENS_PER_TOOL = 512
_TOKENS_PER_TOOL_RESULT = 128
_TOKEN = re.compile(rb"[A-Za-z]{1,4}|\s{2,8}|[^ ]")


def default_limits(
    config: DatasetConfig, splits: Splits, system_prompt: str, worked: bool, written: Mapping[str, Any]
) -> dict[str, int]:
    """Return limits that fit the longest answer of any split, and a prompt 1.5 times as long as the longest.

    Prompts are counted in bytes, which is safe because a token is at least one byte. `written` holds the task file's
    own limits, for which the context also leaves room. Raises ConfigError if a row is too long for any task.
    """
    longest_prompt = longest_reply = 0
    for lines in splits.lines.values():
        for item in map(json.loads, lines):
            prompt = len(item["prompt"].encode())
            for message in item.get("earlier_messages", ()):
                prompt += len(message["content"].encode()) + _TOKENS_PER_MESSAGE
            longest_prompt = max(longest_prompt, prompt)
            reply = item.get("reply", item["answer"]).encode()
            if len(reply) > longest_reply:
                longest_reply = max(longest_reply, _reply_tokens(reply))

    preamble = len(system_prompt.encode()) + _TEMPLATE_TOKENS
    if config.tools:
        turns, reply_tokens = 6, max(longest_reply, 48) + 16
        preamble += len(splits.lines["train"][0].encode()) + _TOKENS_PER_TOOL * len(config.tools)
    else:
        turns, reply_tokens = 1, longest_reply + 8
    if worked:
        reply_tokens = max(reply_tokens, _MIN_WORKED_REPLY_TOKENS)
    elif config.grader == "numeric":
        reply_tokens = max(reply_tokens, _MIN_NUMERIC_REPLY_TOKENS)

    most_turns, most_tokens = _larger(turns, written.get("max_turns")), _larger(reply_tokens, written.get("max_tokens"))
    replies = most_turns * most_tokens + (most_turns - 1) * _TOKENS_PER_TOOL_RESULT
    if reply_tokens > MAX_REPLY_TOKENS or preamble + longest_prompt + reply_tokens > MAX_CONTEXT_TOKENS:
        limits = f"{MAX_REPLY_TOKENS:,} tokens for an answer and {MAX_CONTEXT_TOKENS:,} bytes for a row"
        raise ConfigError(f"{config.file}: a row is longer than the limits of {limits}: shorten it")
    context_tokens = min(MAX_CONTEXT_TOKENS, 128 * math.ceil((preamble + 1.5 * longest_prompt + replies) / 128))
    return {"max_turns": turns, "max_tokens": reply_tokens, "context_tokens": context_tokens}


def _reply_tokens(reply: bytes) -> int:
    """Estimate a reply's tokens from above. A long reply is not counted in bytes, or a model could ramble for long."""
    if len(reply) <= _SHORT_REPLY_BYTES:
        return len(reply)
    return max(_SHORT_REPLY_BYTES, len(_TOKEN.findall(reply)), len(reply) // 2)


def _larger(default: int, written: object) -> int:
    return max(default, written) if isinstance(written, int) else default
