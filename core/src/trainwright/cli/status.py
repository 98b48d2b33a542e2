"""`trainwright status`."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import sleep
from typing import Any

import click

from trainwright.archive import Archive
from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.reports import Row
from trainwright.cli.terminal import format_number, format_table, format_usd, with_mark
from trainwright.config.schema import Settings
from trainwright.store.home import Home

_REFRESH_SECONDS = 2
_MAX_STEPS_SHOWN = 60
_MAX_REQUESTS_SHOWN = 8
_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_STEP_FIELDS = ("arc_step", "mean_reward", "held_out_reward", "validation_rate", "job_success_rate")


@dataclass
class _Snapshot:
    """The state of a home. The fields are those of `status --json`, and their rows are those of `Archive`."""

    run: dict[str, Any] | None = None
    """The latest run."""
    steps: list[dict[str, Any]] = field(default_factory=list)
    episodes: Counter[str] = field(default_factory=Counter)
    """The number of episodes with each status."""
    queue: list[dict[str, Any]] = field(default_factory=list)
    pods: list[dict[str, Any]] = field(default_factory=list)
    costs: list[dict[str, Any]] = field(default_factory=list)
    total_usd_cap: float | None = None


@click.command()
@click.option("--watch", is_flag=True, help=f"Refresh every {_REFRESH_SECONDS} seconds, until Ctrl-C.")
@shared_options
@click.pass_obj
def status(context: CommandContext, watch: bool) -> None:
    """Show the latest run, the queue, the pods and the spending."""
    if watch and context.as_json:
        raise click.UsageError("--watch and --json cannot be used together")
    settings = context.settings()
    with contextlib.suppress(KeyboardInterrupt):
        if watch:
            _watch(context, settings)
        else:
            snapshot = _take_snapshot(settings)
            context.emit(vars(snapshot), _report(snapshot, settings))


def _watch(context: CommandContext, settings: Settings) -> None:
    shown = None
    while True:
        snapshot = _take_snapshot(settings)
        if snapshot != shown:
            report = _report(snapshot, settings)
            click.clear()
            context.emit(vars(snapshot), report + "\n")
            shown = snapshot
        sleep(_REFRESH_SECONDS)


def _take_snapshot(settings: Settings) -> _Snapshot:
    snapshot = _Snapshot(total_usd_cap=settings.budget.total_usd)
    if not Home.exists(settings.home):
        return snapshot
    with Archive(settings.home) as archive:
        for row in archive.counts():
            snapshot.episodes[row["status"]] += row["episodes"]
        snapshot.queue = archive.queue()
        snapshot.pods = archive.pods()
        snapshot.costs = archive.costs()
        if archive.runs():
            run = archive.run("latest")
            run_settings = run.pop("settings")
            snapshot.run = run
            snapshot.steps = [{name: step.get(name) for name in _STEP_FIELDS} for step in archive.steps(run["id"])]
            if snapshot.total_usd_cap is None:  # The cap may have been given only to the `train` command.
                snapshot.total_usd_cap = run_settings["budget"].get("total_usd")
    return snapshot


def _report(snapshot: _Snapshot, settings: Settings) -> str:
    if not (snapshot.episodes or snapshot.run or snapshot.queue or snapshot.costs):
        return "Nothing has run yet."
    return format_table(
        [
            *_run_rows(snapshot),
            ("episodes", _format_counts(snapshot.episodes)),
            *_queue_rows(snapshot.queue, settings),
            *_spending_rows(snapshot, simulated=False),
            *_spending_rows(snapshot, simulated=True),
        ]
    )


def _run_rows(snapshot: _Snapshot) -> list[Row]:
    run, steps = snapshot.run, snapshot.steps
    if run is None:
        return []
    position = f"{run['id']}, step {run['steps']} of {run['total_steps']}"
    rows: list[Row] = [("run", with_mark(position, "simulated", run["simulated"]))]
    if run["state"] == "stopped":
        rows.append(("stopped", f"to resume it, run: trainwright train --resume {run['id']}"))
    rewards = [step["mean_reward"] for step in steps if step["mean_reward"] is not None]
    if not rewards:
        return rows
    rows.append(("reward", f"{rewards[0]:.3f} {_sparkline(rewards[-_MAX_STEPS_SHOWN:])} {rewards[-1]:.3f}"))
    valid = format_number(steps[-1]["validation_rate"], ".0%")
    finished = format_number(steps[-1]["job_success_rate"], ".0%")
    rows.append(("last step", f"valid {valid}, jobs finished {finished}"))
    held_out_rewards = [step["held_out_reward"] for step in steps if step["held_out_reward"] is not None]
    if held_out_rewards:
        rows.append(("held out", format_number(held_out_rewards[-1])))
    return rows


def _queue_rows(queue: Sequence[Mapping[str, Any]], settings: Settings) -> list[Row]:
    """Count the trainings, evaluations and baselines in each state, and show the progress of those that are running."""
    if not queue:
        return [("queue", "none")]
    states_by_kind: dict[str, Counter[str]] = {}
    running: list[Row] = []
    with contextlib.closing(Home(settings.home, read_only=True)) as home:
        for request in queue:
            kind = _kind_of_request(home, request["key"])
            states_by_kind.setdefault(kind, Counter())[request["state"]] += 1
            if request["state"] == "running":
                running.append(("", _describe_progress(request, kind)))
    counts = "; ".join(f"{kind}s: {_format_counts(states)}" for kind, states in states_by_kind.items())
    return [("queue", counts), *running[:_MAX_REQUESTS_SHOWN]]


def _kind_of_request(home: Home, key: str) -> str:
    bundle = home.queue.bundle(key)
    if bundle.trains:
        return "training"
    return "evaluation" if bundle.adapter_of else "baseline"


def _describe_progress(request: Mapping[str, Any], kind: str) -> str:
    name = f"{kind} for {request['episode']}" if request["episode"] else kind
    text = f"{name}: {request['stage'] or 'starting'}"
    if request["steps"] and request["step"] is not None:
        text += f" {request['step']}/{request['steps']}"
    return text


def _spending_rows(snapshot: _Snapshot, *, simulated: bool) -> list[Row]:
    """Describe either the real or the simulated pods and dollars. The two are never added together."""
    rows: list[Row] = []
    pods = [pod for pod in snapshot.pods if pod["simulated"] == simulated]
    if pods:
        states = _format_counts(Counter(pod["state"] for pod in pods))
        hourly_cost = format_usd(sum(pod["usd_per_hour"] for pod in pods))
        rows.append((with_mark("pods", "simulated", simulated), f"{states}; {hourly_cost} an hour"))
        if not all(pod["has_worker"] for pod in pods):
            rows.append(("", "no process is attending to them; to end them, run: trainwright pods down"))
    costs = [row for row in snapshot.costs if row["simulated"] == simulated]
    if costs or not simulated:
        spent = format_usd(sum(row["usd"] for row in costs))
        if snapshot.total_usd_cap is not None:
            spent += f" of {format_usd(snapshot.total_usd_cap)}"
        if any(row["unpriced"] for row in costs):
            spent += ", and entries of unknown price"
        rows.append((with_mark("spent", "simulated", simulated), spent))
    return rows


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def _sparkline(values: Sequence[float]) -> str:
    lowest = min(values)
    span = (max(values) - lowest) or 1
    highest_bar = len(_SPARKLINE_BARS) - 1
    return "".join(_SPARKLINE_BARS[round((value - lowest) / span * highest_bar)] for value in values)
