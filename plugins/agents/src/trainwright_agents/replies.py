"""Parses chat completion responses, including the malformed ones that real endpoints send.

Values typed as `Any` here are unvalidated JSON from the endpoint.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from trainwright import InfrastructureFault, ToolCall, Turn, parse_call

_TRANSIENT_STATUSES = (408, 409, 425, 429)
_GATEWAY_FAILURES = (408, 502, 504, 520, 524)
"""With these statuses, a proxy has lost the reply of a model that may have finished."""
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum context|prompt is too long|maximum model length", re.IGNORECASE
)
_ADVICE_BY_STATUS = {
    401: "check the API key",
    402: "the account is out of credit",
    404: "check --model and --base-url",
}
_TOOLS_UNSUPPORTED = re.compile(r"tool.call.parser|enable-auto-tool-choice|--jinja|support(s|ed)? tool", re.IGNORECASE)
_STANDARD_MESSAGE_FIELDS = ("role", "content", "tool_calls", "function_call", "refusal", "annotations", "audio")
_STANDARD_CALL_FIELDS = ("id", "type", "function", "index")


class TransientError(InfrastructureFault):
    """A request failed, but a retry may succeed. `retry_after` is the wait in seconds that the endpoint asked for."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EmptyReplyError(TransientError):
    """The model replied with neither text nor tool calls. The `turn` may still have its reasoning."""

    def __init__(self, turn: Turn) -> None:
        super().__init__("the endpoint's reply is empty")
        self.turn = turn


class RejectedRequestError(InfrastructureFault):
    """The endpoint refused a request for good. `cause` is its whole explanation."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Usage:
    """What one request used. `usd` is None if the endpoint did not report a cost."""

    input_tokens: int
    output_tokens: int
    usd: float | None
    has_counts: bool = False
    """Whether the endpoint reported both counts, so that a cost can be computed from them."""


def parse_body(text: str) -> dict[str, Any]:
    """Parse a response body. Anything but a JSON object becomes an error body that quotes the start of the text."""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = None
    if isinstance(body, list) and body:  # Gemini wraps its errors in a list.
        body = body[0]
    if isinstance(body, dict):
        return body
    return {"error": {"message": f"not a chat completion: {text[:200]!r}"}}


def without_broken_unicode(value: Any) -> Any:
    """Replace the lone surrogates in a JSON value. JSON can carry them, but they cannot be stored or sent as UTF-8."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def read_usage(body: dict[str, Any]) -> Usage | None:
    """Return the usage that a response reports, or None if it reports none."""
    usage = body.get("usage")
    if not isinstance(usage, dict):
        return None

    def count(*names: str) -> int:
        return next((int(amount) for name in names if (amount := _read_amount(usage.get(name)))), 0)

    input_tokens = count("prompt_tokens", "input_tokens")
    output_names = ("completion_tokens", "output_tokens")
    has_output_count = any(_read_amount(usage.get(name)) is not None for name in output_names)
    # Some endpoints bill reasoning tokens that only the total includes.
    output_tokens = max(count(*output_names), count("total_tokens") - input_tokens if input_tokens else 0)
    # No prompt is empty, so a count of zero is a placeholder.
    has_counts = input_tokens > 0 and (has_output_count or output_tokens > 0)
    return Usage(input_tokens, output_tokens, _read_amount(usage.get("cost")), has_counts)


def may_have_been_billed(status: int, body: dict[str, Any]) -> bool:
    """Return whether a response without usage leaves it open that the model did its work."""
    if status == 200:
        status = _status_in_body(body.get("error")) or status
    return status == 200 or status in _GATEWAY_FAILURES


def _status_in_body(error: Any) -> int | None:
    """Return the real status of an error that an endpoint has sent with status 200, if the error names one."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45][0-9][0-9]", code) else None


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
        echo=_opaque_fields(message, _STANDARD_MESSAGE_FIELDS),
    )
    if finish_reason in ("tool_calls", "function_call") and not turn.calls and not turn.text.strip():
        raise TransientError("the endpoint reported a tool call, but sent none (check the server's tool-call parser)")
    if not turn.text.strip() and not turn.calls and finish_reason != "length":
        raise EmptyReplyError(turn)
    return turn


def _opaque_fields(received: dict[str, Any], standard: tuple[str, ...]) -> dict[str, Any]:
    """Return an endpoint's own additions, such as reasoning and signatures. It may refuse a history without them."""
    added = {name: value for name, value in received.items() if value and name not in standard}
    return dict(without_broken_unicode(added))


def _first_choice(body: dict[str, Any]) -> dict[str, Any]:
    choices = body.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return choices[0]
    return {}


def _handle_error(status: int, error: Any, retry_after: str | None) -> Turn:
    """Return a turn that ends the episode if the context is full. Raise for every other error."""
    if isinstance(error, list):
        error = error[0]
    details = error if isinstance(error, dict) else {"message": error}
    whole_cause = without_broken_unicode(str(details.get("message") or details.get("msg") or details))
    cause = whole_cause[:300]
    code = str(details.get("code"))
    if status == 200:
        status = _status_in_body(details) or 502
    if status in (400, 413, 422) and _CONTEXT_OVERFLOW.search(f"{code} {cause}"):
        return Turn(stop_reason="context")
    message = f"the endpoint answered {status}: {cause}"
    if _TOOLS_UNSUPPORTED.search(cause):
        advice = 'turn tool calling on in the server, or set agent.dialect = "compact"'
        raise RejectedRequestError(f"{message} ({advice})", whole_cause)
    if status in _TRANSIENT_STATUSES or status >= 500:
        raise TransientError(message, _read_retry_after(retry_after))
    if status in _ADVICE_BY_STATUS:
        message += f" ({_ADVICE_BY_STATUS[status]})"
    raise RejectedRequestError(message, whole_cause)


def _read_text(content: Any) -> str:
    """Return the text of a message, whose content may be a string or a list of parts."""
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return str(without_broken_unicode(str(content or "")))


def _read_call(entry: Any) -> ToolCall:
    function = entry.get("function") if isinstance(entry, dict) else None
    if not isinstance(function, dict):
        return ToolCall("invalid", error="the call names no function")
    # The name is sent back in the history, where endpoints accept only these characters.
    name = re.sub(r"[^A-Za-z0-9_-]", "_", str(function.get("name") or "invalid"))[:64]
    call = parse_call(name, function.get("arguments"), without_broken_unicode(str(entry.get("id") or "")))
    return replace(call, echo=_opaque_fields(entry, _STANDARD_CALL_FIELDS))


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
