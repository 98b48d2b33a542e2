"""The `improve` command."""

import math

import click

from trainwright.commands import (
    CommandContext,
    agent_options,
    experiment_rows,
    format_table,
    format_usd,
    provider_option,
    seed_option,
    shared_options,
    task_options,
)
from trainwright_improve.improvement import DEFAULT_MAX_JOBS, Improvement, improve_model


@click.command("improve")
@task_options
@click.option("--budget", type=click.FloatRange(min=0), metavar="USD", help="The most to spend.  [default: 2]")
@click.option(
    "--max-jobs",
    type=click.IntRange(1, 100),
    help=f"The most jobs to train.  [default: the task's max_jobs, or {DEFAULT_MAX_JOBS}]",
)
@agent_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def command(context: CommandContext, budget: float | None, max_jobs: int | None) -> None:
    """Run experiments on a task, and keep the best model.

    If this command is interrupted, run it again to resume it. If it had finished, it prints the stored result.
    """
    if budget is not None and not math.isfinite(budget):
        raise click.UsageError("--budget takes a number of dollars")
    improvement = context.run(lambda engine: improve_model(engine, engine.task(), budget, max_jobs))
    context.emit(improvement.as_json(), _format_improvement(improvement))


def _format_improvement(improvement: Improvement) -> str:
    episode = improvement.episode
    rows: list[tuple[str, object]] = [("episode", f"{episode.id} (simulated)" if episode.simulated else episode.id)]
    rows += experiment_rows(episode.summary())
    if improvement.post_ci and episode.uplift_ci:
        post_low, post_high = improvement.post_ci
        gain_low, gain_high = episode.uplift_ci
        rows += [
            ("base model", f"{episode.best_pre:.3f} on {episode.task.eval_items} {episode.split} items"),
            ("trained", f"{episode.post:.3f}, 95% interval {post_low:.3f} to {post_high:.3f}"),
            ("gain", f"{episode.uplift:+.3f}, 95% interval {gain_low:+.3f} to {gain_high:+.3f}"),
        ]
    if improvement.adapter:
        rows.append(("adapter", improvement.adapter))
    if improvement.job:
        rows.append(("job", improvement.job))
    rows.append(("episode's cost", format_usd(episode.cost_usd)))

    lines = [format_table(rows)]
    if improvement.adapter:
        lines.append(f"Keep it with: trainwright export model {episode.id} DIR")
    elif not improvement.post_ci:
        lines.append(f"Nothing beat the base model: no job finished ({episode.error or episode.status}).")
    elif not improvement.improved:
        lines.append("Nothing beat the base model: the gain's interval does not lie above zero.")
    return "\n".join(lines)
