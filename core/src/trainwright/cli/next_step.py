"""Writes the command line that a command suggests as the next step."""

import shlex
from collections.abc import Sequence

import click

from trainwright.errors import TrainwrightError


def command_line(words: Sequence[str], given_options: Sequence[tuple[str, object]]) -> str | None:
    """Return a line that can be pasted into a shell, or None if the command that `words` begin with is not installed.

    `given_options` are the user's flags with their values. Those that the suggested command takes are repeated.
    """
    context = click.get_current_context().find_root()
    command: click.Command | None = context.command
    for word in words:
        if not isinstance(command, click.Group):
            break
        try:
            command = command.get_command(context, word)
        except TrainwrightError:
            return None
        if command is None:
            return None
        context = click.Context(command, parent=context)
    accepted = {flag for parameter in context.command.params for flag in parameter.opts} - set(words)
    options = [part for flag, value in given_options if flag in accepted for part in (flag, str(value))]
    return shlex.join(["trainwright", *words, *options])
