"""The options that commands share. Their values go into the command's context, and not into its arguments."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from trainwright.cli.context import CliContext, CommandContext, SharedOptions

_Command = TypeVar("_Command", bound=Callable[..., Any])


def setting_option(flag: str, key: str, help: str, **details: Any) -> Callable[[_Command], _Command]:
    """Return a decorator that adds `flag` as a short form of `--set key=VALUE`. `details` go to `click.option`."""

    def store(options: SharedOptions, value: Any) -> None:
        options.flags.append((tuple(key.split(".")), value, flag))

    return _stored_option(flag, store, help=help, **details)


def shared_options(command: _Command) -> _Command:
    """Add `--home`, `--config`, `--set`, `--json`, `--debug` and `--unsafe-no-sandbox`.

    Every command should have these options, so that a user can give them before or after the command's name.
    """
    return _add_options(
        command,
        setting_option("--home", "home", "The folder that stores all results.  [default: ./runs]", metavar="DIR"),
        _stored_option(
            "--config", _store_config_file, metavar="FILE", help="The settings file.  [default: ./trainwright.toml]"
        ),
        _stored_option(
            "--set",
            _store_overrides,
            multiple=True,
            metavar="KEY=VALUE",
            help="Change one setting. This option can be repeated.",
        ),
        _switch("--json", "as_json", "Print the result as one JSON value."),
        _switch("--debug", "debug", "Show logs and tracebacks."),
        _switch("--unsafe-no-sandbox", "unsafe_no_sandbox", "Run agent code even if the sandbox cannot confine it."),
    )


def with_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--home`, `--json` and the other shared options to a plugin's click command.

    The function's first two arguments are the settings and `emit(value, text)`. `emit` prints the command's result:
    `value` as JSON if `--json` was given, and otherwise `text`.
    """

    @functools.wraps(function)
    def command(context: CommandContext, /, **options: Any) -> Any:
        return function(context.settings(), context.emit, **options)

    return shared_options(click.pass_obj(command))


def task_options(command: _Command) -> _Command:
    """Add `--task` and `--base-model`."""
    task_help = "The task: a family, FAMILY:LEVEL, a task file or a data file.  [default: calc_chain:tiny]"
    model_help = "The small model to train, in place of the task's own models."
    return _add_options(
        command,
        setting_option("--task", "task", task_help, metavar="TASK"),
        setting_option("--base-model", "base_model", model_help, metavar="MODEL"),
    )


def provider_option(command: _Command) -> _Command:
    """Add `--provider`."""
    help = "The provider on which jobs run, such as mock for a simulation.  [default: local]"
    return setting_option("--provider", "provider.type", help, metavar="NAME")(command)


def seed_option(command: _Command) -> _Command:
    """Add `--seed`."""
    return setting_option("--seed", "seed", "The seed of the agent and the training.  [default: 0]", type=int)(command)


def agent_options(command: _Command) -> _Command:
    """Add `--agent`, `--model` and `--base-url`."""
    agent_help = "The agent that writes the job.  [default: reference, or openai with --model]"
    return _add_options(
        command,
        setting_option("--agent", "agent.type", agent_help, metavar="NAME"),
        setting_option("--model", "agent.model", "The model that acts as the agent.", metavar="MODEL"),
        setting_option(
            "--base-url",
            "agent.base_url",
            "The OpenAI-compatible endpoint of that model.  [default: OpenRouter]",
            metavar="URL",
        ),
    )


def outer_option(command: _Command) -> _Command:
    """Add `--outer`."""
    return setting_option("--outer", "outer.type", "The trainer of the agent.  [default: local]", metavar="NAME")(
        command
    )


def folder_argument(command: _Command) -> _Command:
    """Add the argument DIR, which the command receives as `folder`."""
    return click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))(command)


def _add_options(command: _Command, *options: Callable[[_Command], _Command]) -> _Command:
    for option in reversed(options):  # Click lists the option that was added last first.
        command = option(command)
    return command


def _stored_option(
    flag: str, store: Callable[[SharedOptions, Any], None], **details: Any
) -> Callable[[_Command], _Command]:
    """Return a decorator that adds an option whose value, if it is given, goes to `store`."""

    def callback(click_context: click.Context, parameter: click.Parameter, value: Any) -> None:
        context = click_context.find_object(CliContext)  # There is none if a test invokes the command by itself.
        if context and value is not None and value is not False:
            store(context.options, value)

    return click.option(flag, expose_value=False, callback=callback, **details)


def _switch(flag: str, attribute: str, help: str) -> Callable[[_Command], _Command]:
    return _stored_option(flag, lambda options, _: setattr(options, attribute, True), is_flag=True, help=help)


def _store_config_file(options: SharedOptions, path: str) -> None:
    options.config_file = Path(path)


def _store_overrides(options: SharedOptions, overrides: tuple[str, ...]) -> None:
    options.overrides.extend(overrides)
