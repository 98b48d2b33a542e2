"""Lets coding agents play episodes: the command `mcp`, and the agent `command`."""

from trainwright import Register, hookimpl
from trainwright_mcp.agent import CommandAgent
from trainwright_mcp.command import mcp_command

__all__ = ["CommandAgent", "register_agents", "register_commands"]


@hookimpl
def register_agents(register: Register) -> None:
    register(CommandAgent)


@hookimpl
def register_commands(register: Register) -> None:
    register(mcp_command)
