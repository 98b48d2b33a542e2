"""What the policies of both kinds of MCP client have in common."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from trainwright import Message, Tool, TrainwrightError, Turn

CallTool = Callable[[str, Mapping[str, Any]], Awaitable[str]]
"""Takes one turn of an episode, and returns the tool's reply."""


class ExternalPolicy:
    """The policy of a program that calls the tools by itself. The engine uses the subclass's `play`."""

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        raise TrainwrightError("a program that connects over MCP can play only whole episodes")
