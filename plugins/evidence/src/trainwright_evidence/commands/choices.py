"""The `choices` command."""

from collections.abc import Mapping
from typing import Any

import click

from trainwright import Archive
from trainwright.commands import CommandContext, format_table, shared_options

_HEADINGS = {
    "stages": "stages",
    "steps_percent": "% of steps",
    "learning_rate": "rate",
    "rank": "rank",
    "rubric": "rubric",
}


@click.command("choices")
@click.argument("run", default="latest")
@shared_options
@click.pass_obj
def command(context: CommandContext, run: str) -> None:
    """Show what an agent chose for each kind of task as it learnt.

    RUN is any unique part of a run's id, and by default the latest run. For each quarter of its steps, the table gives
    the commonest value of each choice, with its share in brackets.
    """
    with Archive(context.settings().home) as archive:
        details, rows = archive.run(run), archive.choices(run)
    lines = [f"{details['id']} (simulated)" if details["simulated"] else details["id"]]
    for kind in dict.fromkeys(row["task_kind"] for row in rows):
        periods = [_format_period(row) for row in rows if row["task_kind"] == kind]
        lines += ["", kind, format_table([("outer steps", "reward", *_HEADINGS.values()), *periods])]
    if not rows:
        lines.append("No step has finished yet.")
    context.emit({"run": details["id"], "simulated": details["simulated"], "choices": rows}, "\n".join(lines))


def _format_period(row: Mapping[str, Any]) -> tuple[str | None, ...]:
    cells = [None if row[name] is None else f"{row[name]} ({row[f'{name}_share']:.0%})" for name in _HEADINGS]
    return (f"{row['first_step']} to {row['last_step']}", f"{row['mean_reward']:.3f}", *cells)
