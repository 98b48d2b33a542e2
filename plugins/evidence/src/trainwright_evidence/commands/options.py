"""The options, settings and tasks that several of the commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from trainwright import Engine, Settings, Task
from trainwright.commands import CommandContext, provider_option, seed_option, setting_option, shared_options
from trainwright_evidence.players import is_checkpoint_name
from trainwright_evidence.tasks import load_tasks

_Command = TypeVar("_Command", bound=Callable[..., Any])


def evaluation_options(command: _Command) -> _Command:
    """Add the options of `evaluate` and `compare`."""
    options = [
        click.option(
            "--task",
            "tasks",
            multiple=True,
            metavar="TASK",
            help="A task to score on, or a quoted pattern of files with *. Repeat the option for more.  "
            "[default: the training and held-out tasks]",
        ),
        setting_option("--base-model", "base_model", "The small model that every job trains.", metavar="MODEL"),
        click.option(
            "--episodes",
            type=click.IntRange(2, 10_000),
            default=16,
            show_default=True,
            help="The number of episodes of each task.",
        ),
        click.option(
            "--training-seed",
            type=click.IntRange(0, 2**53 - 1),
            help="Train every job with this seed, so that equal jobs are trained only once.",
        ),
        provider_option,
        seed_option,
        shared_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def settings_for(context: CommandContext, *agents: str) -> Settings:
    """Return the settings for scoring these agents, in which the split defaults to `test`.

    If any of the agents are checkpoints, the first one's run supplies the settings that the user did not give. That
    checkpoint is then scored under the settings that it was trained with.
    """
    checkpoint_names = [agent for agent in agents if is_checkpoint_name(agent, context.registry)]
    checkpoint = context.find_checkpoint(checkpoint_names[0]) if checkpoint_names else None
    return context.settings(run=checkpoint.run if checkpoint else None, defaults={"eval.split": "test"})


def load_task(engine: Engine) -> Task:
    """Load the task of a command that takes a single `--task`."""
    return load_tasks(engine, [engine.settings.task])[0]
