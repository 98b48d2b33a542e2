"""Stores an agent's messages, and replays them after an interruption so that no turn is paid for twice."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainwright.episodes.agent import profile_of
from trainwright.json_lines import append_json_line, read_json_lines, write_json_lines
from trainwright.rollout.call_formats import parse_call
from trainwright.rollout.messages import Message, Policy, ToolCall, Turn
from trainwright.rollout.tools import Tool


class Trajectory:
    """A file of messages. The messages of an earlier process are kept for as long as the episode repeats them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.earlier: list[Message] = read_json_lines(path)
        self._count = 0
        self._repeating = path.exists()

    @property
    def earlier_turns(self) -> list[Message]:
        """The agent's own messages among the earlier ones."""
        return [message for message in self.earlier if message["role"] == "assistant"]

    def add(self, message: Message) -> None:
        is_repeat = self._count < len(self.earlier) and self.earlier[self._count] == message
        if self._repeating and not is_repeat:
            write_json_lines(self._path, self.earlier[: self._count])
            self._repeating = False
        if not self._repeating:
            append_json_line(self._path, message)
        self._count += 1


class ResumedPolicy:
    """Repeats the stored turns of an interrupted episode, and then hands over to the real policy."""

    def __init__(self, earlier_turns: Sequence[Message], policy: Policy) -> None:
        self._policy = policy
        self.profile = profile_of(policy)
        # A scripted agent tracks its own place in its script and costs nothing, so it simply starts again.
        self._to_repeat = [] if self.profile.scripted else list(earlier_turns)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        if not self._to_repeat:
            return await self._policy.act(messages, tools)
        message = dict(self._to_repeat.pop(0))
        calls = tuple(map(_stored_call, message.pop("tool_calls", ())))
        return Turn(message.pop("content"), calls, echo=message)


def _stored_call(stored: Message) -> ToolCall:
    call = parse_call(stored["function"]["name"], stored["function"]["arguments"], stored["id"])
    return replace(call, echo={key: value for key, value in stored.items() if key not in ("id", "type", "function")})
