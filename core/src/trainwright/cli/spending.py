"""Commands about money and the pods that cost it."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_duration, format_table, format_usd, no_formula
from trainwright.errors import TrainwrightError
from trainwright.store.ledger import COLUMNS

_GROUPS = ("kind", "gpu", "step")


@click.command()
@click.option("--by", type=click.Choice(_GROUPS), multiple=True, help="Show only this table.")
@click.option(
    "--export", type=click.Path(dir_okay=False, path_type=Path), help="Write every entry to a new .jsonl or .csv file."
)
@shared_options
@click.pass_obj
def costs(call: CommandContext, by: tuple[str, ...], export: Path | None) -> None:
    """Show what this home has spent, by kind, GPU and step."""
    if export and export.suffix.lower() not in (".jsonl", ".csv"):
        raise click.UsageError("--export takes a name that ends in .jsonl or .csv")
    with call.existing_home() as home:
        tables = {group: home.ledger.by(group) if home else [] for group in _GROUPS}
        total, simulated = (home.ledger.total_usd(simulated=flag) if home else 0.0 for flag in (False, True))
        held = home.ledger.held_usd() if home else 0.0
        if export:
            _write(export, home.ledger.entries() if home else ())
    unpriced = sum(kind["unpriced"] for kind in tables["kind"])
    remarks = [
        f"Total: {format_usd(total)}" + f", and {unpriced} entries of unknown price" * bool(unpriced),
        f"Set aside for work in flight: {format_usd(held)}" * bool(held),
        f"Simulated, and not in the total: {format_usd(simulated)}" * bool(simulated),
    ]
    shown = [_table(group, tables[group]) + "\n" for group in by or _GROUPS if tables[group]]
    totals = {"total_usd": total, "simulated_usd": simulated, "held_usd": held, "unpriced": unpriced}
    call.emit(totals | {f"{group}s": rows for group, rows in tables.items()}, "\n".join(filter(None, shown + remarks)))


def _table(group: str, sums: Iterable[Mapping[str, Any]]) -> str:
    rows = [
        (
            f"{row.get('run', '')} {row[group]}".strip() + " (simulated)" * row["simulated"],
            *(f"{row[name]:,}" for name in ("entries", "input_tokens", "output_tokens")),
            format_duration(row["seconds"]),
            format_usd(row["usd"]),
        )
        for row in sums
    ]
    return format_table([(group, "entries", "tokens in", "tokens out", "time", "cost"), *rows])


def _write(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    if path.exists():
        raise TrainwrightError(f"{path} already exists")
    with path.open("x", encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".jsonl":
            file.writelines(json.dumps(entry) + "\n" for entry in entries)
        else:
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            writer.writerows([no_formula(entry[name]) for name in COLUMNS] for entry in entries)
