"""`trainwright runs`."""

import csv
from collections.abc import Mapping, Sequence
from typing import Any

import click

from trainwright.archive import Archive
from trainwright.cli.context import CliContext, existing_home
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import escape_formula, format_number, format_table, printable
from trainwright.records.episode import Episode
from trainwright.store.episodes import INDEXED

_DEFAULT_LIMIT = 50


@click.command()
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    help=f"How many episodes to list.  [default: {_DEFAULT_LIMIT}, or all with --csv]",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print the episodes as CSV.")
@shared_options
@click.pass_obj
def runs(context: CliContext, limit: int | None, as_csv: bool) -> None:
    """List the training runs and the latest episodes."""
    if as_csv and context.as_json:
        raise click.UsageError("--csv and --json cannot be used together")
    if as_csv:
        _print_csv(context, limit)
        return
    with existing_home(context.settings()) as home:
        summaries = [home.runs.summary(run) for run in home.runs.matching()] if home else []
        episodes = home.episodes.matching(limit=limit or _DEFAULT_LIMIT) if home else []
    listing = [{"kind": "run", **run} for run in summaries]
    listing += [{"kind": "episode", **episode.summary()} for episode in episodes]
    # Laying out thousands of rows takes seconds, so it is skipped when the table is not printed.
    context.emit(listing, "" if context.as_json else _table(summaries, episodes))
    if listing:
        context.suggest("see the details of the first of these", "show", listing[0]["id"])
    else:
        context.suggest("play a first episode", "run")


def _table(summaries: Sequence[Mapping[str, Any]], episodes: Sequence[Episode]) -> str:
    if not summaries and not episodes:
        return "Nothing has run yet."
    header = ("id", "task", "status", "reward", "uplift", "")
    return format_table([header, *map(_run_row, summaries), *map(_episode_row, episodes)])


def _run_row(run: Mapping[str, Any]) -> tuple[str, ...]:
    steps = run["steps"]
    last_reward = steps[-1]["mean_reward"] if steps else None
    marks = "simulated" if run["simulated"] else ""
    return run["id"], "", f"{len(steps)} steps", format_number(last_reward), "", marks


def _episode_row(episode: Episode) -> tuple[str, ...]:
    applies = {"scripted": episode.agent.scripted, "cached": episode.cached, "simulated": episode.simulated}
    applies["hidden items exposed"] = episode.hidden_items_exposed
    marks = ", ".join(mark for mark in applies if applies[mark])
    reward, uplift = format_number(episode.reward), format_number(episode.uplift, "+.3f")
    return episode.id, episode.task.name, episode.status, reward, uplift, marks


def _print_csv(context: CliContext, limit: int | None) -> None:
    """Print the latest `limit` episodes, or all of them, oldest first."""
    with Archive(context.settings().home) as archive:
        rows = archive.episodes(sort="-started", limit=limit or -1)
    rows.reverse()
    # Episodes may differ in their reward terms, and so in their columns.
    columns = list(dict.fromkeys(column for row in rows for column in row)) or INDEXED
    writer = csv.writer(context.output, lineterminator="\n")
    writer.writerow([escape_formula(column) for column in columns])
    for row in rows:
        writer.writerow([_csv_cell(row.get(column)) for column in columns])


def _csv_cell(value: object) -> object:
    return escape_formula(printable(value)) if isinstance(value, str) else value
