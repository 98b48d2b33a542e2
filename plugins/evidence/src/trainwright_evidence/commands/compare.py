"""The `compare` command."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from trainwright.commands import CommandContext, format_table
from trainwright_evidence.commands.formatting import format_estimate, format_evaluation, format_fixed_job
from trainwright_evidence.commands.options import evaluation_options, settings_for
from trainwright_evidence.comparison import Comparison, SearchWorth, compare_agents
from trainwright_evidence.estimates import METRICS, Means
from trainwright_evidence.tasks import load_tasks


@click.command("compare")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option(
    "--shuffle-facts", is_flag=True, help="Show B the facts of a random task, to test whether it gains by reading them."
)
@evaluation_options
@click.pass_obj
def command(
    context: CommandContext,
    first: str,
    second: str,
    shuffle_facts: bool,
    tasks: Sequence[str],
    episodes: int,
    training_seed: int | None,
) -> None:
    """Compare two agents on paired episodes.

    This prints each agent's scores, and then B minus A, with intervals. A and B may each be a checkpoint, a run or a
    registered agent, as for `evaluate`. There are also two baselines, which take their jobs from the [grid] table.
    `best-fixed` is the single job that does best on the training tasks. `best-of:N` trains N random jobs for each
    task, and keeps the best on the dev split.
    """
    comparison = context.run(
        lambda engine: compare_agents(
            engine, first, second, load_tasks(engine, tasks), episodes, training_seed, shuffle_facts=shuffle_facts
        ),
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
    if comparison.fixed_job:
        sections.append(format_fixed_job(comparison.fixed_job))
    if comparison.search:
        sections.append(_format_search(comparison.search))
    return "\n\n".join(sections)


def _format_search(search: SearchWorth) -> str:
    sizes = range(1, len(search.rewards) + 1)
    table = format_table([("jobs of the search", *sizes), ("reward", *(f"{reward:.3f}" for reward in search.rewards))])
    if search.jobs == 0:
        return f"{table}\n{search.agent} does worse than a single random job."
    at_least = "at least " if search.jobs == len(search.rewards) else ""
    return f"{table}\nOne job of {search.agent} is worth {at_least}{search.jobs} of the search's."


def _difference_row(label: str, means: Means) -> tuple[str, ...]:
    return (label, *(format_estimate(estimate, "+.3f") for estimate in (means.reward, means.post, means.uplift)))
