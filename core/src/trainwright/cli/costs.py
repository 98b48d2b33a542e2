"""`trainwright costs`."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from trainwright.cli.context import CommandContext, existing_home
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import escape_formula, format_duration, format_table, format_usd, with_mark
from trainwright.errors import TrainwrightError
from trainwright.store.ledger import COLUMNS

_GROUPINGS = ("kind", "gpu", "step")


@click.command()
@click.option(
    "--by", type=click.Choice(_GROUPINGS), multiple=True, help="Show only this table. This option can be repeated."
)
@click.option(
    "--export", type=click.Path(dir_okay=False, path_type=Path), help="Write every entry to a new .jsonl or .csv file."
)
@shared_options
@click.pass_obj
def costs(context: CommandContext, by: tuple[str, ...], export: Path | None) -> None:
    """Show what has been spent, by kind of work, GPU and step."""
    if export and export.suffix.lower() not in (".jsonl", ".csv"):
        raise click.UsageError("--export needs a file name that ends in .jsonl or .csv")
    with existing_home(context.settings()) as home:
        if home:
            home.calls.book_lost()
        sums = {grouping: home.ledger.by(grouping) if home else [] for grouping in _GROUPINGS}
        total_usd = home.ledger.total_usd(simulated=False) if home else 0.0
        simulated_usd = home.ledger.total_usd(simulated=True) if home else 0.0
        held_usd = home.ledger.held_usd() if home else 0.0
        assumed_usd = home.ledger.assumed_usd() if home else 0.0
        if export:
            _export_entries(export, home.ledger.entries() if home else ())
    unpriced = sum(row["unpriced"] for row in sums["kind"])

    lines = [_table(grouping, sums[grouping]) + "\n" for grouping in by or _GROUPINGS if sums[grouping]]
    total = f"Total: {format_usd(total_usd)}"
    lines.append(f"{total}, and {unpriced} entries of unknown price" if unpriced else total)
    if assumed_usd:
        lines.append(f"Counted against the caps for entries of unknown price: {format_usd(assumed_usd)}")
    if held_usd:
        lines.append(f"Set aside for work in flight: {format_usd(held_usd)}")
    if simulated_usd:
        lines.append(f"Simulated, and not in the total: {format_usd(simulated_usd)}")

    totals = {"total_usd": total_usd, "simulated_usd": simulated_usd, "held_usd": held_usd, "unpriced": unpriced}
    totals["assumed_usd"] = assumed_usd
    context.emit({**totals, "kinds": sums["kind"], "gpus": sums["gpu"], "steps": sums["step"]}, "\n".join(lines))


def _table(grouping: str, sums: Iterable[Mapping[str, Any]]) -> str:
    rows: list[tuple[str, ...]] = [(grouping, "entries", "tokens in", "tokens out", "time", "cost")]
    for row in sums:
        name = f"{row['run']} {row[grouping]}" if "run" in row else str(row[grouping])
        counts = [f"{row[column]:,}" for column in ("entries", "input_tokens", "output_tokens")]
        label = with_mark(name.strip(), "simulated", row["simulated"])
        rows.append((label, *counts, format_duration(row["seconds"]), format_usd(row["usd"])))
    return format_table(rows)


def _export_entries(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    if path.exists():
        raise TrainwrightError(f"{path} already exists. Give --export another file name")
    with path.open("x", encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".jsonl":
            file.writelines(json.dumps(entry) + "\n" for entry in entries)
        else:
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            for entry in entries:
                writer.writerow([escape_formula(entry[column]) for column in COLUMNS])
