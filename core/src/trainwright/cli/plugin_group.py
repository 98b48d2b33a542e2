"""A click group that also offers the commands of plugins."""

import click

from trainwright.defaults import COMMANDS_BY_PURPOSE, INSTALL_HINTS
from trainwright.errors import TrainwrightError


class GroupWithPlugins(click.Group):
    """Loads the plugins only when one of their commands is needed, so that `doctor` runs even if a plugin is broken.

    A plugin adds a command to a subgroup by putting the subgroup's name first, as in "export model".
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the group's own commands in the order given, and then the commands of plugins, package by package."""
        names = list(self.commands)
        try:
            entries = ctx.obj.registry.entries("command")
        except TrainwrightError:  # `--help` must work even if a plugin is broken.
            return names
        for entry in sorted(entries, key=lambda entry: entry.distribution):
            group, _, name = entry.name.rpartition(" ")
            if group == self._group_name(ctx) and name not in names:
                names.append(name)
        return names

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


class GroupByPurpose(GroupWithPlugins):
    """Lists its commands in `--help` under a heading for each purpose."""

    def sections(self, ctx: click.Context) -> dict[str, dict[str, click.Command]]:
        """Return the installed commands by heading and name. Hidden commands and empty sections are left out."""
        found = {name: self.get_command(ctx, name) for name in self.list_commands(ctx)}
        commands = {name: command for name, command in found.items() if command and not command.hidden}
        sections = {
            heading: {name: commands.pop(name) for name in names if name in commands}
            for heading, names in COMMANDS_BY_PURPOSE.items()
        }
        return {heading: section for heading, section in (sections | {"Other commands": commands}).items() if section}

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = self.sections(ctx)
        width = max(len(name) for section in sections.values() for name in section)
        for heading, section in sections.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), command.get_short_help_str(limit=120)) for name, command in section.items()]
                )
