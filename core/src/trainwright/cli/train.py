"""`trainwright train`."""

from collections.abc import Mapping
from typing import Any

import click

from trainwright.cli.context import CliContext, SharedOptions, existing_home
from trainwright.cli.options import (
    outer_option,
    provider_option,
    seed_option,
    setting_option,
    shared_options,
    task_options,
)
from trainwright.cli.reports import Row, run_report
from trainwright.cli.terminal import format_duration, format_table, format_usd, with_mark
from trainwright.config.schema import Settings
from trainwright.errors import TrainwrightError


@click.command()
@outer_option
@setting_option("--steps", "outer.steps", "The step to stop at.  [default: 10]", type=int)
@click.option("--resume", is_flag=False, flag_value="latest", metavar="[RUN]", help="Resume this run, or the latest.")
@setting_option("--warm-start", "outer.start_from", "Start a new run from RUN or RUN:STEP.", metavar="CHECKPOINT")
@click.option("--smoke", is_flag=True, help="Make the smallest real run: one step of two short jobs.")
@click.option("--dry-run", is_flag=True, help="Estimate the cost and time, and spend nothing.")
@setting_option("--model", "outer.model", "The agent's model.", metavar="MODEL")
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def train(context: CliContext, resume: str | None, smoke: bool, dry_run: bool) -> None:
    """Train the agent on its episodes' rewards."""
    if smoke and dry_run:
        raise click.UsageError("--smoke and --dry-run cannot be used together")
    _let_task_flag_replace_outer_tasks(context.options)
    run_id = _find_run(context.settings(), resume) if resume else None
    settings = context.settings(run=run_id)
    if dry_run:
        estimate = context.run(lambda engine: engine.estimate(run_id), settings)
        context.emit(estimate, _estimate_report(estimate))
    else:
        summary = context.run(lambda engine: engine.train(run_id, smoke=smoke), settings, many=True)
        context.emit(summary, run_report(summary))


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


def _estimate_report(estimate: Mapping[str, Any]) -> str:
    rows: list[Row] = [("to do", f"{estimate['steps']} steps, {estimate['episodes']} episodes")]
    rows += [(task["task"], _describe_job_time(task)) for task in estimate["tasks"]]
    rows += [(f"cost of {kind}", format_usd(usd)) for kind, usd in estimate["usd"].items()]
    total = format_usd(estimate["total_usd"])
    if None in estimate["usd"].values():
        total += ", plus what is unknown"
    rows.append(("total", with_mark(total, "simulated", estimate["simulated"])))
    rows.append(("time in jobs", f"{format_duration(estimate['seconds'])}, {estimate['jobs_at_once']} at once"))
    if estimate["stopped_by"]:
        rows.append(("warning", f"{estimate['stopped_by']} would stop it early"))
    return format_table(rows)


def _describe_job_time(task: Mapping[str, Any]) -> str:
    text = f"{format_duration(task['seconds_per_job'])} a job"
    if task["gpu"]:
        text += f" on {task['gpu']} at {format_usd(task['usd_per_hour'])} an hour"
    basis = "as measured in this home" if task["measured"] else "its time limit, since none was measured"
    return f"{text} ({basis})"
