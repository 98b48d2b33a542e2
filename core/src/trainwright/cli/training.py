"""Commands for the outer loop, and for the machine that runs the queue."""

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import provider_option, seed_option, setting_option, shared_options, task_options
from trainwright.cli.reports import estimate_report, run_report
from trainwright.cli.terminal import format_number, format_table
from trainwright.config.schema import Settings
from trainwright.engine import Engine
from trainwright.errors import TrainwrightError
from trainwright.records.episode import Baseline

_outer_option = setting_option("--outer", "outer.type", "The outer trainer.  [default: local]", metavar="NAME")


@click.command()
@_outer_option
@setting_option("--steps", "outer.steps", "The step to stop at.  [default: 10]", type=int)
@click.option("--resume", is_flag=False, flag_value="latest", metavar="[RUN]", help="Go on with a run, or the latest.")
@setting_option("--warm-start", "outer.start_from", "Begin a new run from RUN or RUN:STEP.", metavar="CHECKPOINT")
@click.option("--smoke", is_flag=True, help="The smallest real run: one step of two short jobs.")
@click.option("--dry-run", is_flag=True, help="Estimate the cost and time, and spend nothing.")
@setting_option("--model", "outer.model", "The agent's model.", metavar="MODEL")
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def train(call: CommandContext, resume: str | None, smoke: bool, dry_run: bool) -> None:
    """Train the agent on its episodes' rewards."""
    call.flags += [(("outer", "tasks"), [value], flag) for key, value, flag in call.flags if key == ("task",)]
    if smoke and dry_run:
        raise click.UsageError("--smoke and --dry-run do not go together")
    if resume:
        with call.existing_home() as home:
            if home is None:
                raise TrainwrightError("this home has no run to resume")
            resume = home.runs.find(resume)
    if dry_run:
        expected = call.run(lambda engine: engine.estimate(resume), call.settings(run=resume))
        call.emit(expected, estimate_report(expected))
        return
    summary = call.run(lambda engine: engine.train(resume, smoke=smoke), call.settings(run=resume), many=True)
    call.emit(summary, run_report(summary))


@click.command()
@_outer_option
@task_options
@provider_option
@shared_options
@click.pass_obj
def baselines(call: CommandContext) -> None:
    """Freeze the untrained models' scores.

    Without --task, it covers the outer loop's tasks if the settings list any.
    """

    async def work(engine: Engine) -> list[Baseline]:
        tasks = [engine.task(spec) for spec in _tasks(engine.settings)]
        return [baseline for task in tasks for baseline in await engine.baselines(task)]

    found = call.run(work)
    listing = [
        {
            "task": baseline.task,
            "model": baseline.model.name,
            "revision": baseline.model.revision,
            "score": baseline.mean,
            "items": len(baseline.scores),
            "hardware": baseline.hardware,
            "simulated": baseline.simulated,
        }
        for baseline in found
    ]
    rows = [
        (b.task, b.model.name, format_number(b.mean), len(b.scores), "simulated" if b.simulated else b.hardware)
        for b in found
    ]
    call.emit(listing, format_table([("task", "model", "score", "items", "hardware"), *rows]))


def _tasks(settings: Settings) -> tuple[str, ...]:
    if settings.source(("task",)) == "--task":
        return (settings.task,)
    return (*(settings.outer.tasks or [settings.task]), *settings.outer.held_out)


@click.command()
@shared_options
@click.pass_obj
def setup(call: CommandContext) -> None:
    """Install and check what jobs need on this machine.

    A job does this by itself if it has not been done.
    """
    lines = Engine(call.settings(), registry=call.registry).set_up()
    call.emit(lines, format_table(lines.items()))


@click.command()
@click.option("--max-pods", type=click.IntRange(min=1), help="The most jobs to run at once.")
@click.option("--once", is_flag=True, help="Stop when the queue is empty.")
@provider_option
@shared_options
@click.pass_obj
def worker(call: CommandContext, max_pods: int | None, once: bool) -> None:
    """Run the queue's jobs."""
    finished = call.run(lambda engine: engine.work(once=once, capacity=max_pods))
    call.emit({"finished": finished}, f"The queue is empty. Jobs finished: {finished}.")
