"""The `compare` command."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from trainwright.commands import CommandContext, format_table
from trainwright_evidence.commands.formatting import format_estimate, format_evaluation
from trainwright_evidence.commands.options import evaluation_options, settings_for
from trainwright_evidence.comparison import Comparison, compare_agents
from trainwright_evidence.estimates import METRICS, Means
from trainwright_evidence.tasks import load_tasks


@click.command("compare")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@evaluation_options
@click.pass_obj
def command(
    context: CommandContext, first: str, second: str, tasks: Sequence[str], episodes: int, training_seed: int | None
) -> None:
    """Compare two agents on paired episodes.

    This prints each agent's scores, and then B minus A, with intervals. A and B may each be a checkpoint, a run or a
    registered agent, as for `evaluate`.
    """
    comparison = context.run(
        lambda engine: compare_agents(engine, first, second, load_tasks(engine, tasks), episodes, training_seed),
        settings_for(context, second, first),
        many=True,
    )
    context.emit(asdict(comparison), _format_comparison(comparison))


def _format_comparison(comparison: Comparison) -> str:
    rows = [_difference_row(means.task, means) for means in comparison.difference.tasks]
    if len(rows) > 1:
        rows.append(_difference_row("all", comparison.difference))
    heading = f"{comparison.second.agent} minus {comparison.first.agent}, on paired episodes"
    table = format_table([("task", *METRICS), *rows])
    sections = [format_evaluation(comparison.first), format_evaluation(comparison.second), f"{heading}\n{table}"]
    return "\n\n".join(sections)


def _difference_row(label: str, means: Means) -> tuple[str, ...]:
    return (label, *(format_estimate(estimate, "+.3f") for estimate in (means.reward, means.post, means.uplift)))
