"""Parses chat completion responses, including the malformed ones that real endpoints send.

Values typed as `Any` here are unvalidated JSON from the endpoint.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from trainwright import InfrastructureFault, ToolCall, Turn, parse_call

_TRANSIENT_STATUSES = (408, 409, 425, 429)
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum context|prompt is too long|maximum model length", re.IGNORECASE
)
_ADVICE_BY_STATUS = {
    401: "check the API key",
    402: "the account is out of credit",
    404: "check --model and --base-url",
}


class TransientError(InfrastructureFault):
    """A request failed, but a retry may succeed. `retry_after` is the wait in seconds that the endpoint asked for."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EmptyReplyError(TransientError):
    """The model replied with neither text nor tool calls."""


@dataclass(frozen=True)
class Usage:
    """What one request used. `usd` is None if the endpoint did not report a cost."""

    input_tokens: int
    output_tokens: int
    usd: float | None


def parse_body(text: str) -> dict[str, Any]:
    """Parse a response body. Anything but a JSON object becomes an error body that quotes the start of the text."""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = None
    if isinstance(body, dict):
        return body
    return {"error": {"message": f"not a chat completion: {text[:200]!r}"}}


def read_usage(body: dict[str, Any]) -> Usage | None:
    """Return the usage that a response reports, or None if it reports none."""
    usage = body.get("usage")
    if not isinstance(usage, dict):
        return None
    return Usage(
        input_tokens=int(_read_amount(usage.get("prompt_tokens")) or 0),
        output_tokens=int(_read_amount(usage.get("completion_tokens")) or 0),
        usd=_read_amount(usage.get("cost")),
    )


def read_turn(status: int, body: dict[str, Any], retry_after: str | None) -> Turn:
    """Return the turn in a response. `retry_after` is the response's `Retry-After` header.

    If the response has no turn, raise TransientError when a retry may help, and InfrastructureFault otherwise.
    """
    choice = _first_choice(body)
    finish_reason = choice.get("finish_reason")
    error = body.get("error") or choice.get("error")
    if status != 200 or error or finish_reason == "error":
        return _handle_error(
            status, error or body.get("message") or body.get("detail") or "no cause given", retry_after
        )
    message = choice.get("message")
    if not isinstance(message, dict):
        raise TransientError("the endpoint's reply has no message")
    calls = message.get("tool_calls")
    turn = Turn(
        text=_read_text(message.get("content")),
        calls=tuple(_read_call(call) for call in calls) if isinstance(calls, list) else (),
        stop_reason="length" if finish_reason == "length" else "stop",
        echo={name: message[name] for name in ("reasoning_details", "reasoning_content") if message.get(name)},
    )
    if not turn.text.strip() and not turn.calls and finish_reason != "length":
        raise EmptyReplyError("the endpoint's reply is empty")
    return turn


def _first_choice(body: dict[str, Any]) -> dict[str, Any]:
    choices = body.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return choices[0]
    return {}


def _handle_error(status: int, error: Any, retry_after: str | None) -> Turn:
    """Return a turn that ends the episode if the context is full. Raise for every other error."""
    details = error if isinstance(error, dict) else {"message": error}
    cause = str(details.get("message") or details)[:300]
    code = str(details.get("code"))
    if status == 200:  # Some endpoints send an error with status 200, and put the real status in the body.
        status = int(code) if re.fullmatch(r"[45][0-9][0-9]", code) else 502
    if status in (400, 413, 422) and _CONTEXT_OVERFLOW.search(f"{code} {cause}"):
        return Turn(stop_reason="context")
    message = f"the endpoint answered {status}: {cause}"
    if status in _TRANSIENT_STATUSES or status >= 500:
        raise TransientError(message, _read_retry_after(retry_after))
    if status in _ADVICE_BY_STATUS:
        message += f" ({_ADVICE_BY_STATUS[status]})"
    raise InfrastructureFault(message)


def _read_text(content: Any) -> str:
    """Return the text of a message, whose content may be a string or a list of parts."""
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    # JSON can carry lone surrogates, which could not be stored as UTF-8.
    return str(content or "").encode(errors="replace").decode()


def _read_call(entry: Any) -> ToolCall:
    function = entry.get("function") if isinstance(entry, dict) else None
    if not isinstance(function, dict):
        return ToolCall("invalid", error="the call names no function")
    # The name is sent back in the history, where endpoints accept only these characters.
    name = re.sub(r"[^A-Za-z0-9_-]", "_", str(function.get("name") or "invalid"))[:64]
    return parse_call(name, function.get("arguments"), str(entry.get("id") or ""))


def _read_amount(value: Any) -> float | None:
    """Return a value as a non-negative number of a plausible size, or None if it is not one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and 0 <= number < 1e12 else None


def _read_retry_after(header: str | None) -> float | None:
    """Return the seconds that a `Retry-After` header asks for, or None if the header is missing or invalid."""
    import urllib3  # Every command loads this plugin, and few commands need this import.

    if header is None:
        return None
    try:
        return urllib3.Retry().parse_retry_after(header)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        # urllib3 accepts only the standard's whole seconds and dates, but an endpoint may send a fraction such as 1.5.
        return _read_amount(header)
