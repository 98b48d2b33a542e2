"""The `headroom` command."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from trainwright.commands import CommandContext, format_table, provider_option, seed_option, shared_options
from trainwright_evidence.commands.formatting import format_fixed_job
from trainwright_evidence.commands.options import settings_for
from trainwright_evidence.grid_headroom import Headroom, measure_headroom
from trainwright_evidence.tasks import load_tasks, training_specs


@click.command("headroom")
@click.option(
    "--task",
    "tasks",
    multiple=True,
    metavar="TASK",
    help="A task, or a quoted pattern of files with *. Repeat the option for more.  [default: the training tasks]",
)
@provider_option
@seed_option
@shared_options
@click.pass_obj
def command(context: CommandContext, tasks: Sequence[str]) -> None:
    """Find out whether different tasks need different jobs.

    This trains every job of the [grid] table on each task, and compares each task's best job with the best single job
    for all. An agent can beat a fixed job by no more than that gap, unless it leaves the grid.
    """
    result = context.run(
        lambda engine: measure_headroom(engine, load_tasks(engine, tasks or training_specs(engine.settings))),
        settings_for(context),
        many=True,
    )
    context.emit(asdict(result), _format_headroom(result))


def _format_headroom(result: Headroom) -> str:
    rows = [(row.task, f"{row.retested.fixed:.3f}", f"{row.retested.best:.3f}", row.best_job) for row in result.tasks]
    simulated = " (simulated)" if result.simulated else ""
    return "\n".join(
        [
            f"Rewards on the {result.split} split, with a new training seed{simulated}",
            format_table([("task", "fixed job", "best job", "settings of the best job"), *rows]),
            format_fixed_job(result.fixed_job),
            f"The headroom is {result.gap:+.3f}. It was {result.gap_when_chosen:+.3f} in the episodes that chose the "
            "jobs, which includes their luck.",
        ]
    )
