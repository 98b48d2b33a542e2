"""The text that `train --dry-run` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainwright.cli.terminal import format_duration, format_table, format_usd, with_mark

_LABELS = {
    "held_out": "held-out jobs",
    "boot_and_idle": "booting and idle pods",
    "agent": "the agent",
    "storage": "a month of storage",
}


def estimate_report(estimate: Mapping[str, Any]) -> str:
    """Describe the result of `Engine.estimate`."""
    work = f"{estimate['steps']} steps, {estimate['episodes']} episodes"
    if estimate["held_out_episodes"]:
        work += f", and {estimate['held_out_episodes']} held-out episodes"
    rows = [("to do", work), *((task["task"], _describe_job_time(task)) for task in estimate["tasks"])]
    for kind, usd in estimate["usd"].items():
        if usd != 0:
            rows.append((f"cost of {_LABELS.get(kind, kind)}", _describe_cost(usd, estimate["usd_ranges"][kind])))
    total = _describe_cost(estimate["total_usd"], estimate["total_usd_range"])
    if None in estimate["usd"].values():
        total += ", plus what is unknown"
    rows.append(("total", with_mark(total, "simulated", estimate["simulated"])))
    rows.append(("time in jobs", f"{format_duration(estimate['seconds'])}, {estimate['jobs_at_once']} at once"))
    if estimate["stopped_by"]:
        rows.append(("warning", f"{estimate['stopped_by']} would stop it early"))
    return format_table(rows)


def _describe_cost(usd: float | None, bounds: Sequence[float] | None) -> str:
    if not bounds or bounds[0] == bounds[1]:
        return format_usd(usd)
    return f"about {format_usd(usd)}, from {format_usd(bounds[0])} to {format_usd(bounds[1])}"


def _describe_job_time(task: Mapping[str, Any]) -> str:
    text = f"{format_duration(task['seconds_per_job'])} a job"
    if task["gpu"]:
        text += f" on {task['gpu']} at {format_usd(task['usd_per_hour'])} an hour"
    basis = "as measured in this home" if task["measured"] else "its time limit, since none was measured"
    return f"{text} ({basis})"
