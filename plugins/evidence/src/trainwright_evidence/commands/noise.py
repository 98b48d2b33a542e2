"""The `noise` command."""

import math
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
from trainwright_evidence.commands.options import load_task, settings_for
from trainwright_evidence.reward_noise import NoiseAnalysis, measure_noise

_VERDICTS = {
    "signal": "Ranks within a group are mostly signal.",
    "noise": "Ranks within a group are mostly noise. Try more eval items, longer jobs, or jobs that differ more.",
    "unclear": "Ranks within a group look like signal, but chance could explain them. Try more --jobs or --seeds.",
}


@click.command("noise")
@task_options
@click.option("--agent", default="search", show_default=True, help="The agent or checkpoint that writes the jobs.")
@click.option("--jobs", type=click.IntRange(2, 64), default=4, show_default=True, help="The number of distinct jobs.")
@click.option("--seeds", type=click.IntRange(2, 32), default=3, show_default=True, help="The number of seeds per job.")
@provider_option
@seed_option
@shared_options
@click.pass_obj
def command(context: CommandContext, agent: str, jobs: int, seeds: int) -> None:
    """Measure how much of the reward is due to chance.

    This trains several jobs with several seeds each. It then splits the reward's variance into the parts that come from
    the job, from the training seed and from the choice of items.
    """
    analysis = context.run(
        lambda engine: measure_noise(engine, load_task(engine), agent, jobs, seeds),
        settings_for(context, agent),
        many=True,
    )
    context.emit(asdict(analysis), _format_analysis(analysis))


def _format_analysis(analysis: NoiseAnalysis) -> str:
    heading = f"{analysis.task}: rewards of jobs by {analysis.agent}"
    if analysis.simulated:
        heading += " (simulated)"
    seed_columns = [f"seed {index + 1}" for index in range(len(analysis.jobs[0].rewards))]
    reward_rows = [(job.job_hash, *map(format_number, job.rewards)) for job in analysis.jobs]
    source_rows = [
        (source.replace("_", " "), format_number(math.sqrt(variance)), format_number(analysis.share[source], ".0%"))
        for source, variance in analysis.variance.items()
    ]
    lines = [
        heading,
        format_table([("job", *seed_columns), *reward_rows]),
        "",
        format_table([("source", "standard deviation", "share of variance"), *source_rows]),
        "",
        f"The job explains {analysis.reliability:.0%} of the variance within a group (p = {analysis.p_value:.3f}). "
        f"Two jobs keep their order under another seed {analysis.same_order:.0%} of the time.",
        _VERDICTS[analysis.verdict],
    ]
    return "\n".join(lines)
