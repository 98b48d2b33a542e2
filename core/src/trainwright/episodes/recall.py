"""An interrupted episode's turns, played again for nothing before its agent goes on."""

import json
from collections.abc import Sequence
from pathlib import Path

from trainwright.disk import append_line, read_lines, write_atomically
from trainwright.episodes.agent import profile_of
from trainwright.portable.dialects import parse_call
from trainwright.portable.tools import Tool
from trainwright.portable.turns import Message, Policy, Turn


class Trajectory:
    """A file of messages. What an earlier process wrote stays there for as long as the episode repeats it."""

    def __init__(self, path: Path) -> None:
        self._path, self.earlier = path, read_lines(path)
        self._count, self._repeating = 0, path.exists()

    def add(self, message: Message) -> None:
        if self._repeating and self.earlier[self._count : self._count + 1] != [message]:
            write_atomically(self._path, "".join(json.dumps(kept) + "\n" for kept in self.earlier[: self._count]))
            self._repeating = False
        if not self._repeating:
            append_line(self._path, message)
        self._count += 1


class Recalled:
    def __init__(self, trajectory: Sequence[Message], policy: Policy) -> None:
        self._policy, self.profile = policy, profile_of(policy)
        # A script keeps its place in itself, and costs nothing, so it begins again.
        self._said = [] if self.profile.scripted else [m for m in trajectory if m["role"] == "assistant"]

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        if not self._said:
            return await self._policy.act(messages, tools)
        echo = dict(self._said.pop(0))
        calls = tuple(
            parse_call(call["function"]["name"], call["function"]["arguments"], call["id"])
            for call in echo.pop("tool_calls", ())
        )
        return Turn(echo.pop("content"), calls, echo=echo)
