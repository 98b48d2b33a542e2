"""Commands that ask whether a result is real."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import provider_option, seed_option, setting_option, shared_options, task_options
from trainwright.config.schema import Settings
from trainwright.engine import Engine
from trainwright.tasks.task import Task
from trainwright_evidence import agents, control_jobs, reports, rescoring, variance
from trainwright_evidence.players import is_registered

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _trial_options(command: _Command) -> _Command:
    options = [
        click.option("--task", "tasks", multiple=True, metavar="TASK", help="Repeatable.  [default: the outer loop's]"),
        setting_option("--base-model", "base_model", "The only small model that the tasks allow.", metavar="MODEL"),
        click.option(
            "--episodes", type=click.IntRange(2, 10_000), default=16, show_default=True, help="For each task."
        ),
        click.option(
            "--training-seed", type=click.IntRange(0, 2**53 - 1), help="One for all, so that equal jobs run once."
        ),
        provider_option,
        seed_option,
        shared_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.argument("checkpoint")
@_trial_options
@click.pass_obj
def evaluate(call: CommandContext, /, checkpoint: str, tasks: Sequence[str], **trials: Any) -> None:
    """Score an agent on the test split, with intervals.

    CHECKPOINT is RUN:STEP, RUN or "latest" for a run's last step, or an agent such as search or openai:MODEL.
    """
    found = call.run(
        lambda engine: agents.evaluate(engine, checkpoint, _tasks(engine, tasks), **trials),
        _settings(call, checkpoint),
        many=True,
    )
    call.emit(found, reports.evaluation(found))


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@_trial_options
@click.pass_obj
def compare(call: CommandContext, /, first: str, second: str, tasks: Sequence[str], **trials: Any) -> None:
    """B less A, in paired episodes, with intervals.

    Each is an agent, a checkpoint or a run, as for `evaluate`.
    """
    found = call.run(
        lambda engine: agents.compare(engine, first, second, _tasks(engine, tasks), **trials),
        _settings(call, second, first),
        many=True,
    )
    call.emit(found, reports.comparison(found))


@click.command()
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def controls(call: CommandContext) -> int:
    """Run jobs that should not teach beside a task's reference job."""
    found = call.run(lambda engine: control_jobs.controls(engine, _one_task(engine)), _settings(call), many=True)
    call.emit(found, reports.controls(found))
    return int(any(job["status"] == "infra_failed" for job in found["jobs"]))


@click.command()
@task_options
@click.option("--agent", default="search", show_default=True, help="Who writes the jobs: an agent or a checkpoint.")
@click.option("--jobs", type=click.IntRange(2, 64), default=4, show_default=True, help="How many different jobs.")
@click.option("--seeds", type=click.IntRange(2, 32), default=3, show_default=True, help="How often each is trained.")
@provider_option
@seed_option
@shared_options
@click.pass_obj
def noise(call: CommandContext, agent: str, jobs: int, seeds: int) -> None:
    """Split the reward's variance into job, training seed and eval sampling."""
    found = call.run(
        lambda engine: variance.noise(engine, _one_task(engine), agent, jobs=jobs, seeds=seeds),
        _settings(call, agent),
        many=True,
    )
    call.emit(found, reports.noise(found))


@click.command()
@click.argument("run")
@shared_options
@click.pass_obj
def rescore(call: CommandContext, run: str) -> None:
    """Apply the configured reward to a stored run. Nothing is run or changed."""

    async def work(engine: Engine) -> dict[str, Any]:
        return rescoring.rescore(engine, run)

    found = call.run(work)
    call.emit(found, reports.rescoring(found))


def _settings(call: CommandContext, *agents: str) -> Settings:
    """Beneath what is given lie the settings of the first checkpoint's run, so it is scored as it was trained."""
    trained = [agent for agent in agents if not is_registered(agent, call.registry)]
    checkpoint = call.find_checkpoint(trained[0]) if trained else None
    return call.settings(run=checkpoint.run if checkpoint else None, defaults={"eval.split": "test"})


def _tasks(engine: Engine, specs: Sequence[str]) -> list[Task]:
    settings = engine.settings
    # The local trainer's own default must not shorten the jobs of an agent that it never trained.
    steps = 0 if settings.source(("outer", "max_job_steps")) == "default" else settings.outer.max_job_steps
    specs = specs or (*(settings.outer.tasks or [settings.task]), *settings.outer.held_out)
    return [engine.task(spec).shortened(steps) for spec in specs]


def _one_task(engine: Engine) -> Task:
    return _tasks(engine, [engine.settings.task])[0]
