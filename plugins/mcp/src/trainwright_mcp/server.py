"""Speaks MCP for one episode, with the official SDK. The SDK takes a second to import, so that happens on first use."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any, Self, cast

from trainwright import Progress, Task, Tool

if TYPE_CHECKING:
    from mcp import types
    from mcp.server import ServerRequestContext

SERVER_NAME = "trainwright"
MAX_MESSAGE_BYTES = 16 * 2**20
_POLL_SECONDS = 0.2
_POLLS_BETWEEN_HEARTBEATS = 25
# Some clients show a model only the tools, and the tools' usual descriptions assume that it has the instructions.
_HINTS = {
    "read_file": " Read INSTRUCTIONS.md first: it describes the task.",
    "get_results": " If the call times out, the experiments go on, so call it again.",
}


def opening_prompt(task: Task) -> str:
    """Return the few lines that lead a coding agent to the episode's instructions."""
    return (
        f"Your task is to write a job that trains a small language model on {task.name}. Work through the tools of "
        f"the MCP server {SERVER_NAME}. Its workspace is not on your disk, so use its read_file, write_file and "
        "edit_file in place of your own. First call its read_file with the path INSTRUCTIONS.md, and finish by calling "
        "submit_job."
    )


@dataclass
class EpisodeServer:
    """Offers an episode's tools to each connection."""

    task: Task
    tools: tuple[Tool, ...]
    call: Callable[[str, dict[str, Any], str | None], Awaitable[str]]
    """Takes a tool's name, its arguments and the name that the client gave itself, and returns the tool's reply."""
    progress: Callable[[], Progress | None]
    """Returns what the episode is busy with, if anything."""
    has_had_a_client: bool = False
    """Whether any client has asked for the tools or called one."""

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one connection until its client leaves, and then close it."""
        from mcp.server import Server
        from mcp.server.stdio import stdio_server

        server: Server[Any] = Server(
            SERVER_NAME,
            version=metadata.version("trainwright-mcp"),
            instructions=opening_prompt(self.task),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        lines = cast(Any, _Lines(reader, writer))
        with contextlib.closing(writer):
            async with stdio_server(lines, lines) as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())

    async def _list_tools(self, context: "ServerRequestContext[Any]", params: object) -> "types.ListToolsResult":
        from mcp import types

        self.has_had_a_client = True
        tools = [
            types.Tool(
                name=tool.name,
                description=tool.description + _HINTS.get(tool.name, ""),
                input_schema=tool.schema()["function"]["parameters"],
            )
            for tool in self.tools
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, context: "ServerRequestContext[Any]", params: "types.CallToolRequestParams"
    ) -> "types.CallToolResult":
        from mcp import types

        self.has_had_a_client = True
        greeting = context.session.client_params
        reporting = asyncio.create_task(self._report_progress(context, params.name))
        try:
            reply = await self.call(
                params.name, params.arguments or {}, greeting.client_info.name if greeting else None
            )
        finally:
            reporting.cancel()
        return types.CallToolResult(content=[types.TextContent(text=reply)], is_error=reply.startswith("error:"))

    async def _report_progress(self, context: "ServerRequestContext[Any]", tool: str) -> None:
        """Report each change, and repeat the latest every few seconds so that a client does not give up on the call."""
        sent, count = None, 0
        for poll in itertools.count():
            # At first, the latest progress may be that of work which has ended.
            progress = self.progress() if poll else None
            message = _describe(progress) if progress else f"running {tool}"
            if message != sent or poll % _POLLS_BETWEEN_HEARTBEATS == 0:
                sent, count = message, count + 1
                await context.session.report_progress(count, message=message)  # MCP wants a number that only rises.
            await asyncio.sleep(_POLL_SECONDS)


def _describe(progress: Progress) -> str:
    return f"{progress.stage} {progress.step}/{progress.steps}" if progress.step and progress.steps else progress.stage


@dataclass
class _Lines:
    """A connection in the shape of the text files that the SDK's transport reads and writes.

    The SDK's own files read in a thread that cannot be cancelled, so a signal could not stop the server.
    """

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        with contextlib.suppress(ConnectionError, ValueError):  # A message that is too long raises ValueError.
            if line := await self.reader.readline():
                return line.decode(errors="replace")
        raise StopAsyncIteration

    async def write(self, text: str) -> None:
        if not self.writer.is_closing():
            self.writer.write(text.encode())

    async def flush(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self.writer.drain()
