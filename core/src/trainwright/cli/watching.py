"""The essentials of a home, in a terminal."""

import collections
import contextlib
from collections.abc import Mapping
from time import sleep
from typing import Any

import click

from trainwright.archive import Archive
from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_number, format_table, format_usd
from trainwright.config.schema import Settings
from trainwright.store.home import DATABASE

_SECONDS = 2
_BARS = "▁▂▃▄▅▆▇█"
_STEPS_SHOWN, _JOBS_SHOWN = 60, 8


@click.command()
@click.option("--watch", is_flag=True, help=f"Show it anew every {_SECONDS} seconds, until Ctrl-C.")
@shared_options
@click.pass_obj
def status(call: CommandContext, watch: bool) -> None:
    """Show the latest run, the queue, the pods and the spending."""
    if watch and call.as_json:
        raise click.UsageError("--watch and --json do not go together")
    settings, shown = call.settings(), None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            if (found := _look(settings)) != shown:
                if watch:
                    click.clear()
                call.emit(shown := found, _report(found) + "\n" * watch)
            if not watch:
                return
            sleep(_SECONDS)


def _look(settings: Settings) -> dict[str, Any]:
    found: dict[str, Any] = {"run": None, "steps": [], "episodes": {}, "queue": [], "pods": [], "costs": []}
    cap = settings.budget.total_usd
    if (settings.home.expanduser() / DATABASE).exists():
        with Archive(settings.home) as archive:
            statuses: collections.Counter[str] = collections.Counter()
            for row in archive.counts():
                statuses[row["status"]] += row["episodes"]
            found |= {"episodes": statuses, "queue": archive.queue(), "pods": archive.pods(), "costs": archive.costs()}
            if archive.runs():
                found["run"] = run = archive.run("latest")
                stored = run.pop("settings")["budget"].get("total_usd")
                cap = stored if cap is None else cap
                kept = ("arc_step", "mean_reward", "held_out_reward", "validation_rate", "job_success_rate")
                found["steps"] = [{name: step.get(name) for name in kept} for step in archive.steps(run["id"])]
    return found | {"total_usd_cap": cap}


def _report(found: Mapping[str, Any]) -> str:
    if not (found["episodes"] or found["run"] or found["queue"] or found["costs"]):
        return "Nothing has run yet."
    rows: list[tuple[str, str]] = []
    if run := found["run"]:
        rows.append(
            ("run", f"{run['id']}, step {run['steps']} of {run['total_steps']}" + " (simulated)" * run["simulated"])
        )
    if rewards := [step["mean_reward"] for step in found["steps"] if step["mean_reward"] is not None]:
        last = found["steps"][-1]
        valid, finished = (format_number(last[name], ".0%") for name in ("validation_rate", "job_success_rate"))
        held_out = [step["held_out_reward"] for step in found["steps"] if step["held_out_reward"] is not None]
        rows += [
            ("reward", f"{rewards[0]:.3f} {_sparkline(rewards[-_STEPS_SHOWN:])} {rewards[-1]:.3f}"),
            ("last step", f"valid {valid}, jobs finished {finished}"),
            *(("held out", format_number(reward)) for reward in held_out[-1:]),
        ]
    states = collections.Counter(job["state"] for job in found["queue"])
    rows += [("episodes", _counted(found["episodes"])), ("queue", _counted(states))]
    for job in [job for job in found["queue"] if job["state"] == "running"][:_JOBS_SHOWN]:
        where = f" {job['step']}/{job['steps']}" if job["steps"] and job["step"] is not None else ""
        rows.append(("", f"{job['episode'] or 'baseline'}: {job['stage'] or 'starting'}{where}"))
    for simulated, mark in ((False, ""), (True, " (simulated)")):
        if pods := [pod for pod in found["pods"] if pod["simulated"] == simulated]:
            rate = format_usd(sum(pod["usd_per_hour"] for pod in pods))
            rows.append((f"pods{mark}", f"{_counted(collections.Counter(p['state'] for p in pods))}; {rate} an hour"))
        if (costs := [row for row in found["costs"] if row["simulated"] == simulated]) or not simulated:
            cap = "" if found["total_usd_cap"] is None else f" of {format_usd(found['total_usd_cap'])}"
            unknown = ", and entries of unknown price" * any(row["unpriced"] for row in costs)
            rows.append((f"spent{mark}", format_usd(sum(row["usd"] for row in costs)) + cap + unknown))
    return format_table(rows)


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def _sparkline(values: list[float]) -> str:
    low, span = min(values), max(values) - min(values) or 1
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
