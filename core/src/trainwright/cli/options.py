"""The options that commands share. They may be given before or after the command's name."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from trainwright.cli.context import CommandContext

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _noted(apply: Callable[[CommandContext, Any], None], *names: str, **details: Any) -> Callable[[_Command], _Command]:
    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> None:
        if value is not None and value is not False:
            apply(context.find_object(CommandContext) or CommandContext(sys.stdout), value)

    return click.option(*names, expose_value=False, callback=callback, **details)


def setting_option(flag: str, key: str, help: str, **details: Any) -> Callable[[_Command], _Command]:
    """A flag that is short for `--set key=VALUE`."""
    path = tuple(key.split("."))
    return _noted(lambda call, value: call.flags.append((path, value, flag)), flag, help=help, **details)


def shared_options(command: _Command) -> _Command:
    def switch(flag: str, name: str, help: str) -> Callable[[_Command], _Command]:
        return _noted(lambda call, _: setattr(call, name, True), flag, is_flag=True, help=help)

    options = [
        setting_option("--home", "home", "Where all state is kept.  [default: ./runs]", metavar="DIR"),
        _noted(
            lambda call, path: setattr(call, "config", Path(path)),
            "--config",
            metavar="FILE",
            help="Settings.  [default: ./trainwright.toml]",
        ),
        _noted(
            lambda call, texts: call.overrides.extend(texts),
            "--set",
            multiple=True,
            metavar="KEY=VALUE",
            help="Change one setting.",
        ),
        switch("--json", "as_json", "Print one JSON value."),
        switch("--debug", "debug", "Show logs and tracebacks."),
        switch("--unsafe-no-sandbox", "unsafe_no_sandbox", "Run agent code even where it cannot be confined."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def with_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a plugin's click command: adds `--home`, `--json` and the other shared options.

    The function is first given the settings, and `emit(value, text)`, which prints one or the other as its result.
    """

    @functools.wraps(function)
    def command(call: CommandContext, /, **options: Any) -> Any:
        return function(call.settings(), call.emit, **options)

    return shared_options(click.pass_obj(command))


def task_options(command: _Command) -> _Command:
    task = setting_option(
        "--task", "task", "family[:level], or a task file.  [default: calc_chain:tiny]", metavar="TASK"
    )
    model = setting_option("--base-model", "base_model", "The only small model that the task allows.", metavar="MODEL")
    return task(model(command))


def provider_option(command: _Command) -> _Command:
    return setting_option("--provider", "provider.type", "Where jobs run.  [default: local]", metavar="NAME")(command)


def seed_option(command: _Command) -> _Command:
    return setting_option("--seed", "seed", "Seeds the agent and the training.  [default: 0]", type=int)(command)


def agent_options(command: _Command) -> _Command:
    agent = "Who writes the job.  [default: reference, or openai with --model]"
    options = [
        setting_option("--agent", "agent.type", agent, metavar="NAME"),
        setting_option("--model", "agent.model", "The agent's model.", metavar="MODEL"),
        setting_option("--base-url", "agent.base_url", "The agent's endpoint.  [default: OpenRouter]", metavar="URL"),
    ]
    for option in reversed(options):
        command = option(command)
    return command
