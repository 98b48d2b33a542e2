"""Commands that only look."""

import csv
import json
from dataclasses import asdict
from typing import Any

import click

from trainwright.archive import Archive
from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.reports import episode_report, marks, run_report
from trainwright.cli.terminal import format_number, format_table, inert, no_formula
from trainwright.doctor import run_checks
from trainwright.effective_settings import effective_settings
from trainwright.errors import TrainwrightError
from trainwright.inputs.tables import flatten
from trainwright.store.episodes import INDEXED


@click.command()
@shared_options
@click.pass_obj
def plugins(call: CommandContext) -> None:
    """List the installed plugins."""
    fields = ("kind", "name", "distribution", "version")
    rows = [[getattr(entry, field) for field in fields] for entry in call.registry.entries()]
    call.emit([dict(zip(fields, row, strict=True)) for row in rows], format_table([fields, *rows]))


@click.command()
@shared_options
@click.pass_obj
def tasks(call: CommandContext) -> None:
    """List the task families and their levels."""
    families = [entry.plugin for entry in call.registry.entries("task_family")]
    listing = [{"family": f.name, "levels": list(f.levels), "held_out": f.held_out} for f in families]
    rows = [
        (f"{family.name}:{name}", ", ".join(model.name for model in level.models), "held out" * family.held_out)
        for family in families
        for name, level in family.levels.items()
    ]
    call.emit(listing, format_table([("task", "models", ""), *rows]))


@click.command()
@click.option("--limit", type=click.IntRange(min=1), help="How many episodes.  [default: 50, or all with --csv]")
@click.option("--csv", "as_csv", is_flag=True, help="Print the episodes as a table.")
@shared_options
@click.pass_obj
def runs(call: CommandContext, limit: int | None, as_csv: bool) -> None:
    """List the training runs and the latest episodes."""
    if as_csv:
        _print_csv(call, limit)
        return
    with call.existing_home() as home:
        trainings = [home.runs.summary(run) for run in home.runs.matching()] if home else []
        episodes = home.episodes.matching(limit=limit or 50) if home else []
    rows: list[tuple[Any, ...]] = [
        (
            run["id"],
            "",
            f"{len(steps)} steps",
            format_number(steps[-1]["mean_reward"] if steps else None),
            "",
            "simulated" * run["simulated"],
        )
        for run in trainings
        for steps in [run["steps"]]
    ]
    rows += [
        (e.id, e.task.name, e.status, format_number(e.reward), format_number(e.uplift, "+.3f"), ", ".join(marks(e)))
        for e in episodes
    ]
    listing = [{"kind": "run", **run} for run in trainings] + [{"kind": "episode", **e.summary()} for e in episodes]
    call.emit(
        listing,
        format_table([("id", "task", "status", "reward", "uplift", ""), *rows]) if rows else "Nothing has run yet.",
    )


def _print_csv(call: CommandContext, limit: int | None) -> None:
    if call.as_json:
        raise click.UsageError("--csv and --json do not go together")
    with Archive(call.settings().home) as archive:
        rows = archive.episodes(sort="-started", limit=limit or -1)[::-1]
    names = list(dict.fromkeys(name for row in rows for name in row)) or INDEXED
    cells = ([inert(c) if isinstance(c := row.get(name), str) else c for name in names] for row in rows)
    csv.writer(call.output, lineterminator="\n").writerows(map(no_formula, line) for line in (names, *cells))


@click.command()
@click.argument("id")
@shared_options
@click.pass_obj
def show(call: CommandContext, id: str) -> None:
    """Show an episode or a run.

    ID is any unique part of its id, or "latest" for the latest run, or without one the latest episode.
    """
    with call.existing_home() as home:
        if home and id == "latest":
            id = (home.runs.matching() or [home.episodes.find(id).id])[-1]
        trainings = [home.runs.summary(run) for run in home.runs.matching(id)] if home else []
        episodes = home.episodes.matching(id, limit=2) if home else []
    if len(trainings) + len(episodes) != 1:
        raise TrainwrightError(
            f"{'several ids match' if trainings or episodes else 'no id matches'} {id!r}; see `trainwright runs`"
        )
    if episodes:
        call.emit(episodes[0].summary(), episode_report(episodes[0]))
    else:
        call.emit(trainings[0], run_report(trainings[0]))


@click.command()
@shared_options
@click.pass_obj
def doctor(call: CommandContext) -> int:
    """Check the plugins, settings, keys, sandbox and home."""
    checks = run_checks(call.settings)
    healthy = all(check.ok for check in checks)
    rows = [(check.name, "ok" if check.ok else "FAILED", check.detail) for check in checks]
    call.emit({"ok": healthy, "checks": [asdict(check) for check in checks]}, format_table(rows))
    return int(not healthy)


@click.group()
def config() -> None:
    """Look at the settings."""


@config.command("show")
@shared_options
@click.pass_obj
def show_config(call: CommandContext) -> None:
    """Show every setting, and where its value came from."""
    settings = call.settings()
    listing = [
        {"key": ".".join(key), "value": value, "source": settings.source(key)}
        for key, value in flatten(effective_settings(settings, call.registry))
    ]
    rows = [
        (row["key"], None if row["value"] is None else json.dumps(row["value"], ensure_ascii=False), row["source"])
        for row in listing
    ]
    call.emit(listing, format_table([("key", "value", "source"), *rows]))
