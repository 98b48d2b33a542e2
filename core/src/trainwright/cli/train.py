"""`trainwright train`."""

import click

from trainwright import defaults
from trainwright.cli.context import CliContext, SharedOptions, existing_home
from trainwright.cli.estimate_report import estimate_report
from trainwright.cli.options import (
    outer_option,
    provider_option,
    seed_option,
    setting_option,
    shared_options,
    task_options,
)
from trainwright.cli.reports import run_report
from trainwright.config.schema import Settings
from trainwright.errors import TrainwrightError


@click.command()
@outer_option
@setting_option("--steps", "outer.steps", "The step at which to stop.  [default: 10, or the trainer's own]", type=int)
@click.option(
    "--resume", is_flag=False, flag_value="latest", metavar="[RUN]", help="Resume RUN, or by default the latest run."
)
@setting_option("--warm-start", "outer.start_from", "Start a new run from RUN or RUN:STEP.", metavar="CHECKPOINT")
@click.option("--smoke", is_flag=True, help="Make the smallest real run: one step of two short jobs.")
@click.option("--dry-run", is_flag=True, help="Estimate the cost and time, and spend nothing.")
@setting_option("--model", "outer.model", "The model to train as the agent.", metavar="MODEL")
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def train(context: CliContext, resume: str | None, smoke: bool, dry_run: bool) -> None:
    """Train the agent on the rewards of its episodes.

    Each step plays groups of episodes, updates the agent and saves a checkpoint. All the steps together form a run.
    """
    if smoke and dry_run:
        raise click.UsageError("--smoke and --dry-run cannot be used together")
    _let_task_flag_replace_outer_tasks(context.options)
    run_id = _find_run(context.settings(), resume) if resume else None
    settings = context.settings(run=run_id)
    if dry_run:
        estimate = context.run(lambda engine: engine.estimate(run_id), settings)
        context.emit(estimate, estimate_report(estimate))
        context.suggest("start training", "train", *(["--resume", run_id] if run_id else []))
    else:
        summary = context.run(lambda engine: engine.train(run_id, smoke=smoke), settings, many=True)
        context.emit(summary, run_report(summary))
        if smoke:
            context.suggest("estimate the cost of a whole run", "train", "--dry-run")
        elif summary["steps"] and summary["steps"][-1]["checkpoint"]:
            context.suggest(
                "measure what the agent has learnt", defaults.COMPARE_COMMAND, f"{summary['id']}:0", summary["id"]
            )


def _let_task_flag_replace_outer_tasks(options: SharedOptions) -> None:
    """Make `--task` the only training task, even if a config file lists `outer.tasks`."""
    for key, value, flag in list(options.flags):
        if key == ("task",):
            options.flags.append((("outer", "tasks"), [value], flag))


def _find_run(settings: Settings, name: str) -> str:
    with existing_home(settings) as home:
        if home is None:
            raise TrainwrightError(f"there is no run to resume in {settings.home}. Check --home, or omit --resume")
        return home.runs.find(name)
