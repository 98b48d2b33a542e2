"""The messages that a policy is given, and the turn that it replies with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from .tools import Tool

Message = dict[str, Any]
"""A chat message in the format of OpenAI's chat API."""

StopReason = Literal["stop", "length", "context"]
"""Why a reply ended: the model ended it, it reached the token limit, or the context was full."""


@dataclass(frozen=True)
class ToolCall:
    """A tool call that a policy asks for. If the call could not be parsed, `error` says why."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    error: str | None = None
    echo: Mapping[str, Any] = field(default_factory=dict)
    """Fields that the endpoint wants back, unchanged, with the call."""


@dataclass(frozen=True)
class Turn:
    """One reply of a policy. A policy that is being trained also gives the tokens and their log-probabilities."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop_reason: StopReason = "stop"
    prompt_ids: tuple[int, ...] = ()
    sampled_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    echo: Mapping[str, Any] = field(default_factory=dict)
    """Fields that the endpoint wants back, unchanged, in the assistant's message."""


class Policy(Protocol):
    """Whatever takes turns in a conversation: an agent, or the small model. One object serves one conversation."""

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        """Return the next reply to the conversation so far."""


@runtime_checkable
class Chooser(Protocol):
    """A policy that can also restrict its reply to a list of texts. An evaluator's policies may implement this."""

    async def choose(self, messages: Sequence[Message], choices: Sequence[str]) -> Turn:
        """Return a turn whose text is one of `choices`, by decoding only tokens that lead to one of them."""
