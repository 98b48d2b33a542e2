"""A click group that also offers the commands of plugins."""

import contextlib

import click

from trainwright.defaults import INSTALL_HINTS
from trainwright.errors import TrainwrightError


class GroupWithPlugins(click.Group):
    """Plugins are loaded only when one of their commands is needed, so that `doctor` runs even if one is broken."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from_plugins: list[str] = []
        with contextlib.suppress(TrainwrightError):
            for entry in ctx.obj.registry.entries("command"):
                group, _, name = entry.name.rpartition(" ")
                if group == self._group_name(ctx):
                    from_plugins.append(name)
        return list(dict.fromkeys([*self.commands, *from_plugins]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        full_name = f"{self._group_name(ctx)} {cmd_name}".strip()
        is_first_party = any(full_name in kinds.get("command", ()) for kinds in INSTALL_HINTS.values())
        if is_first_party or ctx.obj.registry.has("command", full_name):
            # For one of our own commands that is not installed, this raises an error that says how to install it.
            command: click.Command = ctx.obj.registry.get("command", full_name)
            return command
        return None

    def _group_name(self, ctx: click.Context) -> str:
        return str(self.name) if ctx.parent else ""
