"""`trainwright baselines`."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import outer_option, provider_option, shared_options, task_options
from trainwright.cli.terminal import format_number, format_table
from trainwright.config.schema import Settings
from trainwright.engine import Engine
from trainwright.records.episode import Baseline


@click.command()
@outer_option
@task_options
@provider_option
@shared_options
@click.pass_obj
def baselines(context: CommandContext) -> None:
    """Score the untrained models, and store those scores.

    Later episodes are measured against the stored scores. Other commands score a missing baseline themselves, except
    `train` on Tinker. Without --task, this command scores the tasks that `train` would use.
    """
    frozen = context.run(_freeze_baselines)
    rows: list[tuple[object, ...]] = [("task", "model", "score", "items", "hardware")]
    for baseline in frozen:
        hardware = "simulated" if baseline.simulated else baseline.hardware
        rows.append((baseline.task, baseline.model.name, format_number(baseline.mean), len(baseline.scores), hardware))
    context.emit([_as_json(baseline) for baseline in frozen], format_table(rows))
    context.suggest("estimate the cost of training the agent", "train", "--dry-run")


async def _freeze_baselines(engine: Engine) -> list[Baseline]:
    # All tasks are loaded first, so that a mistake in any of them is found before money is spent.
    tasks = [engine.task(spec) for spec in _task_specs(engine.settings)]
    return [baseline for task in tasks for baseline in await engine.baselines(task)]


def _task_specs(settings: Settings) -> tuple[str, ...]:
    if settings.source(("task",)) == "--task":
        return (settings.task,)
    training_tasks = settings.outer.tasks or (settings.task,)
    return (*training_tasks, *settings.outer.held_out)


def _as_json(baseline: Baseline) -> dict[str, object]:
    return {
        "task": baseline.task,
        "model": baseline.model.name,
        "revision": baseline.model.revision,
        "score": baseline.mean,
        "items": len(baseline.scores),
        "hardware": baseline.hardware,
        "simulated": baseline.simulated,
        "warning": baseline.warning,
    }
