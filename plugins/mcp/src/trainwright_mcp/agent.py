"""The agent `command`, which starts a coding agent's own program for each episode."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from trainwright import (
    Agent,
    Check,
    ConfigError,
    EpisodeSession,
    Family,
    InfrastructureFault,
    Profile,
    Table,
    Task,
    redact,
)
from trainwright_mcp import isolation, relay
from trainwright_mcp.policy import CallTool, ExternalPolicy
from trainwright_mcp.private_files import find_private_files
from trainwright_mcp.program import choose_mechanism, running, script_command
from trainwright_mcp.server import MAX_MESSAGE_BYTES, SERVER_NAME, EpisodeServer, opening_prompt

_LOG = "agent.log"
_LOG_CHARACTERS_SHOWN = 400
_SECONDS_TO_LEAVE = 10
"""How long a program may go on once its work has ended, for example to write its own transcript."""
_TIME_LIMIT = "time_limit"
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_VARIABLE_PREFIX = "TRAINWRIGHT_"
_VALUES_IN_VARIABLES = ("prompt", "mcp_config", "mcp_server")


class CommandConfig(Table):
    command: tuple[str, ...] = ()
    """The program and its arguments, which may hold placeholders. No shell reads them."""
    commands: dict[str, tuple[str, ...]] = {}
    """Several such programs by name. `model` chooses one."""
    model: str | None = None
    """A name in `commands`, or else the value of `{model}`. For `evaluate` and `compare`, write `command:NAME`."""
    max_seconds: float = Field(default=3600, gt=0)
    """How long the program may work. If `episode.max_seconds` is lower, that limit applies."""
    max_concurrent: int = Field(default=4, ge=1)
    """How many episodes `evaluate` and `compare` play at once."""


class CommandAgent(Agent):
    """Starts a program for each episode, which plays it through an MCP server."""

    name = "command"
    Config = CommandConfig
    config: CommandConfig

    def __init__(self, config: Table | None = None) -> None:
        super().__init__(config)
        self.max_concurrent_episodes = self.config.max_concurrent

    def identity(self) -> dict[str, Any]:
        """Leave out the other programs and the concurrency, so that changing them does not repeat stored episodes."""
        chosen = {"command": list(self._command()), "model": self.config.model, "max_seconds": self.config.max_seconds}
        return {"name": self.name, "version": self.version, **chosen}

    def policy(self, family: Family, task: Task, seed: int) -> "ProgramPolicy":
        return ProgramPolicy(self._located_command(), self.config, family, seed)

    async def diagnose(self) -> Sequence[Check]:
        try:
            return [Check("agent", True, f"the program is {self._located_command()[0]}")]
        except ConfigError as error:
            return [Check("agent", False, str(error))]

    def _command(self) -> tuple[str, ...]:
        model, commands = self.config.model, self.config.commands
        command = commands.get(model or "", self.config.command)
        if not command and commands:
            raise ConfigError(f"set agent.model to one of agent.commands ({', '.join(commands)}), or set agent.command")
        if not command:
            raise ConfigError('set agent.command to a program and its arguments, such as ["my-agent", "{prompt}"]')
        if any("\0" in argument for argument in command):
            raise ConfigError("the agent's command cannot hold a NUL character")
        has_placeholder = any("{model}" in argument for argument in command)
        if has_placeholder and not model:
            raise ConfigError("the agent's command has the placeholder {model}, so set agent.model")
        if model and not has_placeholder and model not in commands:
            raise ConfigError(f"agent.commands has no {model!r}, and agent.command has no placeholder {{model}} for it")
        return command

    def _located_command(self) -> list[str]:
        """Return the command with the program's absolute path, because the program runs in another folder."""
        program, *arguments = self._command()
        path = shutil.which(os.path.expanduser(_fill(program, {"project": os.getcwd()})))
        if path is None:
            raise ConfigError(f"the agent's program {program!r} was not found, or is not executable")
        return [os.path.abspath(path), *arguments]


class ProgramPolicy(ExternalPolicy):
    """One run of the program. The server is in this process, so the program needs no access to the home."""

    def __init__(self, command: Sequence[str], config: CommandConfig, family: Family, seed: int) -> None:
        self.profile = Profile(name=CommandAgent.name, model=config.model or Path(command[0]).name, external=True)
        self.max_seconds = config.max_seconds
        self._command = command
        self._values = {"model": config.model or "", "seed": str(seed), "project": os.getcwd()}
        self._family = family

    async def play(self, session: EpisodeSession, call: CallTool) -> str:
        """Run the program. Raises InfrastructureFault if it fails before its first tool call, or never connects."""
        task, log = session.record.task, Path(session.record.path, _LOG)
        log.touch()
        server = EpisodeServer(
            task, session.tools, lambda name, arguments, _: call(name, arguments), lambda: session.progress
        )
        try:
            exit_code = await self._run(session, server, log)
        except asyncio.CancelledError:
            if session.record.stop_reason == _TIME_LIMIT and not server.has_had_a_client:
                raise InfrastructureFault(_failure("did not connect within its time limit", log)) from None
            raise

        if not server.has_had_a_client:
            raise InfrastructureFault(_failure(f"exited with code {exit_code} before it connected to the server", log))
        if exit_code and not session.record.turns:  # This is how a program ends that is not logged in.
            raise InfrastructureFault(_failure(f"exited with code {exit_code} before its first tool call", log))
        if exit_code:
            session.update(error=_failure(f"exited with code {exit_code}", log))
        return "exited"

    async def _run(self, session: EpisodeSession, server: EpisodeServer, log: Path) -> int:
        """Run the program in a temporary folder, and return its exit code."""
        private = find_private_files(session.settings, self._family, session.record.task)
        mechanism = await choose_mechanism(private.paths)
        shows_the_seed = private.seed_is_in_command_line and mechanism != isolation.NAMESPACES
        session.update(hidden_items_exposed=mechanism == isolation.NONE or private.has_other_source or shows_the_seed)

        with tempfile.TemporaryDirectory(prefix="trainwright-agent-", ignore_cleanup_errors=True) as temporary:
            folder = Path(temporary)
            values = self._values | {"prompt": opening_prompt(session.record.task)} | _write_connection_files(folder)
            command = [self._command[0], *(_fill(argument, values) for argument in self._command[1:])]
            program = running(
                command, variables=_variables(values), folder=folder, log=log, mechanism=mechanism, hidden=private.paths
            )
            async with _listening(server, folder / "socket"), program as process:
                try:
                    return await process.wait()
                except asyncio.CancelledError:
                    if session.record.stop_reason not in (None, _TIME_LIMIT):
                        with contextlib.suppress(TimeoutError):
                            await asyncio.wait_for(process.wait(), _SECONDS_TO_LEAVE)
                    raise


@contextlib.asynccontextmanager
async def _listening(server: EpisodeServer, path: Path) -> AsyncIterator[None]:
    """Serve every connection to a Unix socket. A program that starts the server again continues the same episode."""
    connections: list[asyncio.Task[None]] = []

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.append(asyncio.create_task(server.serve(reader, writer)))

    try:
        listener = await asyncio.start_unix_server(accept, path, limit=MAX_MESSAGE_BYTES)
    except OSError as error:
        raise InfrastructureFault(f"cannot listen on {path}: {error}. Set TMPDIR to a short path") from None
    try:
        yield
    finally:
        listener.close()
        for connection in connections:
            connection.cancel()
        await asyncio.gather(*connections, return_exceptions=True)


def _write_connection_files(folder: Path) -> dict[str, str]:
    """Write a program that connects to the socket, and a config that names it. Returns their placeholders' values."""
    server, config = folder / "mcp-server", folder / "mcp.json"
    server.write_text(f"#!/bin/sh\nexec {shlex.join([*script_command(relay.__file__), str(folder / 'socket')])}\n")
    server.chmod(0o700)
    config.write_text(json.dumps({"mcpServers": {SERVER_NAME: {"type": "stdio", "command": str(server), "args": []}}}))
    return {"mcp_server": str(server), "mcp_config": str(config)}


def _fill(argument: str, values: Mapping[str, str]) -> str:
    """Replace the known placeholders. Other braces stay, because an argument may be JSON or TOML."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), argument)


def _variables(values: Mapping[str, str]) -> dict[str, str]:
    """Return the program's environment. Trainwright's own settings are left out, because one is the eval seed."""
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(_VARIABLE_PREFIX)}
    return inherited | {_VARIABLE_PREFIX + name.upper(): values[name] for name in _VALUES_IN_VARIABLES}


def _failure(what: str, log: Path) -> str:
    output = redact(log.read_text("utf-8", errors="replace")).strip()[-_LOG_CHARACTERS_SHOWN:]
    return f"the agent's program {what}. Its {_LOG} ends with: {output}" if output else f"the agent's program {what}"
