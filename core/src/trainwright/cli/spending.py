"""Commands about money and the pods that cost it."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click
import tomlkit

from trainwright import benchmark as matrix
from trainwright.cli.invocation import Invocation, provider_option, shared_options, task_options
from trainwright.cli.terminal import columns, dollars, duration, no_formula
from trainwright.errors import TrainwrightError
from trainwright.store.home import DATABASE
from trainwright.store.ledger import COLUMNS

_GROUPS = ("kind", "gpu", "step")


@click.command()
@click.option("--by", type=click.Choice(_GROUPS), multiple=True, help="Show only this table.")
@click.option(
    "--export", type=click.Path(dir_okay=False, path_type=Path), help="Write every entry to a new .jsonl or .csv file."
)
@shared_options
@click.pass_obj
def costs(call: Invocation, by: tuple[str, ...], export: Path | None) -> None:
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
        f"Total: {dollars(total)}" + f", and {unpriced} entries of unknown price" * bool(unpriced),
        f"Set aside for work in flight: {dollars(held)}" * bool(held),
        f"Simulated, and not in the total: {dollars(simulated)}" * bool(simulated),
    ]
    shown = [_table(group, tables[group]) + "\n" for group in by or _GROUPS if tables[group]]
    totals = {"total_usd": total, "simulated_usd": simulated, "held_usd": held, "unpriced": unpriced}
    call.emit(totals | {f"{group}s": rows for group, rows in tables.items()}, "\n".join(filter(None, shown + remarks)))


def _table(group: str, sums: Iterable[Mapping[str, Any]]) -> str:
    rows = [
        (
            f"{row.get('run', '')} {row[group]}".strip() + " (simulated)" * row["simulated"],
            *(f"{row[name]:,}" for name in ("entries", "input_tokens", "output_tokens")),
            duration(row["seconds"]),
            dollars(row["usd"]),
        )
        for row in sums
    ]
    return columns([(group, "entries", "tokens in", "tokens out", "time", "cost"), *rows])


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


@click.group(invoke_without_command=True)
@shared_options
@click.pass_context
def pods(context: click.Context) -> None:
    """List this home's pods."""
    if not context.invoked_subcommand:
        _show_pods(context.obj, down=False)


@pods.command()
@shared_options
@click.pass_obj
def down(call: Invocation) -> int:
    """Fetch finished results, then delete all of this home's pods."""
    return int(_show_pods(call, down=True) > 0)


def _show_pods(call: Invocation, *, down: bool) -> int:
    has_home = (call.settings().home.expanduser() / DATABASE).exists()
    found = call.drive(lambda engine: engine.pods(down=down)) if has_home else []
    rows = [
        (p["provider"], p["name"], p["id"], p["gpu"], p["state"], duration(p["seconds"]), dollars(p["usd_per_hour"]))
        for p in found
    ]
    table = columns([("provider", "pod", "id", "GPUs", "state", "age", "an hour"), *rows])
    warning = "\nThese may still cost money. Run this again, or delete them in the cloud's console." * down
    call.emit(found, table + warning if found else "This home has no pods.")
    return len(found)


@click.command()
@task_options
@provider_option
@shared_options
@click.pass_obj
def benchmark(call: Invocation) -> int:
    """Time a task's reference job on each rung and base model. It rents pods."""
    measures = call.drive(matrix.benchmark, many=True)
    ladder, simulated = (
        matrix.best_ladder(measures),
        call.registry.get("provider", call.settings().provider.type).simulated,
    )
    rows = [
        (
            m.rung.label,
            m.rung.cloud,
            m.model,
            m.seconds and duration(m.seconds),
            m.usd and dollars(m.usd),
            m.error or "",
        )
        for m in measures
    ]
    table = columns([("GPUs", "cloud", "model", "time", "a job" + " (simulated)" * simulated, ""), *rows])
    lines = [
        f"    {{ {', '.join(f'{k} = {tomlkit.item(v).as_string()}' for k, v in rung.items())} }},\n" for rung in ladder
    ]
    pasted = f"[provider]\nladder = [\n{''.join(lines)}]" if ladder else "No rung finished every job."
    listing = [
        {**m.rung.model_dump(), "model": m.model, "seconds": m.seconds, "usd": m.usd, "error": m.error}
        for m in measures
    ]
    call.emit({"simulated": simulated, "measures": listing, "ladder": ladder}, f"{table}\n\n{pasted}")
    return int(not ladder)
