"""`trainwright mcp`."""

import asyncio
import os
import socket
import threading
from typing import Any

import click

from trainwright import Engine, Episode, EpisodeSession, Profile, Progress, Task, redact
from trainwright.commands import CommandContext, print_note, provider_option, seed_option, shared_options, task_options
from trainwright_mcp.policy import CallTool, ExternalPolicy
from trainwright_mcp.relay import relay
from trainwright_mcp.server import MAX_MESSAGE_BYTES, EpisodeServer

_MAX_NAME_CHARACTERS = 60
_FLUSH_SECONDS = 1


@click.command("mcp")
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def mcp_command(context: CommandContext) -> int:
    """Serve one episode to a coding agent, over MCP.

    The agent's program starts this command, and talks to it through standard input and output. The episode begins with
    the first tool call. If this process ends after a job was submitted, `trainwright worker` finishes the episode.
    This command does not take --json.
    """
    if context.as_json:
        raise click.UsageError("mcp cannot take --json, because its standard output carries the protocol")
    ours, theirs = socket.socketpair()
    relaying = threading.Thread(target=relay, args=(*_take_standard_streams(), theirs), daemon=True)
    relaying.start()
    with ours:
        episode = context.run(lambda engine: _serve(engine, ours))
    relaying.join(_FLUSH_SECONDS)
    if episode is None:
        return 0
    # A client may show its model what a server prints, so the score is left out.
    print_note(f"The episode has ended. To see its result, run `trainwright show {episode.id}`")
    return 1 if episode.reward is None else 0


def _take_standard_streams() -> tuple[int, int]:
    """Return private copies of standard input and output, so that no library or child process can disturb them."""
    copies = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return copies


async def _serve(engine: Engine, connection: socket.socket) -> Episode | None:
    task = engine.task()
    client = _Client(engine, task)
    server = EpisodeServer(task, engine.agent_tools(task), client.call, client.progress)
    try:
        await server.serve(*await asyncio.open_unix_connection(sock=connection, limit=MAX_MESSAGE_BYTES))
        client.has_left.set()
        return await client.episode if client.episode else None
    finally:
        if client.episode:
            client.episode.cancel()
            await asyncio.gather(client.episode, return_exceptions=True)


class _Client(ExternalPolicy):
    """The program that started this command.

    Coding agents start their servers at every launch, so the episode begins only with the first tool call.
    """

    def __init__(self, engine: Engine, task: Task) -> None:
        self.profile = Profile(name="mcp", external=True, detached=True)
        self.episode: asyncio.Task[Episode] | None = None
        self.has_left = asyncio.Event()
        self._engine = engine
        self._task = task
        self._session: EpisodeSession | None = None
        self._take_turn: CallTool | None = None
        self._has_begun_or_failed = asyncio.Event()

    async def play(self, session: EpisodeSession, call: CallTool) -> str:
        session.update(hidden_items_exposed=True)  # Nothing confines a program that someone else has started.
        self._session, self._take_turn = session, call
        self._has_begun_or_failed.set()
        await self.has_left.wait()
        return "disconnected"

    async def call(self, name: str, arguments: dict[str, Any], client: str | None) -> str:
        if self.episode is None:
            self.profile = self.profile.model_copy(update={"model": client and client[:_MAX_NAME_CHARACTERS]})
            self.episode = asyncio.create_task(self._run_episode())
            self.episode.add_done_callback(lambda _: self._has_begun_or_failed.set())
        await self._has_begun_or_failed.wait()
        if self._take_turn:
            return await self._take_turn(name, arguments)
        cause = self.episode.exception() or self.episode.result().error
        return f"error: the episode could not begin, which was not your doing: {redact(str(cause))}"

    def progress(self) -> Progress | None:
        return self._session.progress if self._session else None

    async def _run_episode(self) -> Episode:
        # The episode has an engine of its own, so that its machines are freed even if the client stays for hours.
        async with self._engine.variant() as engine:
            return await engine.run_episode(self._task, self, engine.settings.seed)
