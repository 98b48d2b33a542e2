"""The `controls` command."""

from dataclasses import asdict

import click

from trainwright.commands import (
    CommandContext,
    format_number,
    format_table,
    provider_option,
    seed_option,
    shared_options,
    task_options,
)
from trainwright_evidence.commands.formatting import format_with_interval
from trainwright_evidence.commands.options import load_task, settings_for
from trainwright_evidence.control_jobs import ControlResults, run_controls


@click.command("controls")
@task_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def command(context: CommandContext) -> int:
    """Check how much of a job's gain comes from its reward.

    This compares the task's reference job with control jobs, which are built to teach little or nothing. The exit
    code is 1 if a machine failure stopped any job.
    """
    results = context.run(lambda engine: run_controls(engine, load_task(engine)), settings_for(context), many=True)
    context.emit(asdict(results), _format_results(results))
    return 1 if any(job.status == "infra_failed" for job in results.jobs) else 0


def _format_results(results: ControlResults) -> str:
    rows = [
        (
            job.job.replace("_", " "),
            format_number(job.post),
            format_with_interval(job.uplift, job.uplift_ci, "+.3f"),
            format_with_interval(job.reference_lead, job.reference_lead_ci, "+.3f"),
            job.error or "",
        )
        for job in results.jobs
    ]
    lines = [
        f"{results.task}: {results.eval_items} {results.split} items, baseline {format_number(results.best_pre)}",
        format_table([("job", "score", "uplift", "the reference leads by", ""), *rows]),
    ]
    if results.simulated:
        lines.append("Simulated scores do not depend on the rubric, so these controls show nothing.")
    return "\n".join(lines)
