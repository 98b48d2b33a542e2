"""`trainwright experiment`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from trainwright.cli.context import CliContext
from trainwright.cli.options import folder_argument, provider_option, seed_option, shared_options, task_options
from trainwright.cli.reports import Row
from trainwright.cli.terminal import format_number, format_table, format_usd, with_mark
from trainwright.jobs.problem import Problem

_POINTS_A_ROW = 8


@click.command()
@folder_argument
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def experiment(context: CliContext, folder: Path) -> int:
    """Train a workspace's job, and score it on the dev items.

    This shows the score, the training curve and some failed items. It uses no hidden item. If you then submit the same
    job with the same seed, it is not trained again.
    """
    settings = context.settings_for_workspace(folder)
    summary = context.run(lambda engine: engine.experiment(engine.task(), folder, engine.settings.seed), settings)
    context.emit(summary, _report(summary))
    if summary["status"] == "completed":
        context.suggest("score these weights on the hidden items", "submit", str(folder))
    return 0 if summary["status"] == "completed" else 1


def _report(summary: Mapping[str, Any]) -> str:
    status = with_mark(summary["status"], "simulated", summary["simulated"])
    rows: list[Row] = [("status", f"{status}: {summary['error']}" if summary["error"] else status)]
    rows.append(("task", summary["task"]))
    rows += [("problem", Problem(**problem)) for problem in summary["problems"]]
    if summary["status"] == "invalid":
        return format_table(rows)

    job = f"{summary['base_model']}, seed {summary['seed']}, {summary['tokens']:,} tokens"
    rows.append(("job", with_mark(job, "cached", summary["cached"])))
    if summary["dev_score"] is not None:
        before, after = format_number(summary["dev_baseline"]), format_number(summary["dev_score"])
        rows.append(("dev score", f"{before} → {after} on {summary['eval_items']} dev items"))
    points = [f"{step}: {reward:.3f}" for step, reward in summary["training_reward_by_step"].items()]
    for start in range(0, len(points), _POINTS_A_ROW):
        rows.append(("" if start else "reward by step", "  ".join(points[start : start + _POINTS_A_ROW])))
    rows += [("cost", format_usd(summary["cost_usd"])), ("folder", summary["path"])]
    return "\n\n".join([format_table(rows), *map(_describe_failure, summary["failed_dev_items"])])


def _describe_failure(failure: Mapping[str, Any]) -> str:
    heading = f"A failed dev item (expected: {failure['expected']}; stop reason: {failure['stop_reason']})"
    return "\n  ".join([heading, *failure["transcript"]])
