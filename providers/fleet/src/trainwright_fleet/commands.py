"""The commands `pods` and `benchmark`."""

import click
import tomlkit

from trainwright import Home
from trainwright.commands import (
    CommandContext,
    format_duration,
    format_table,
    format_usd,
    provider_option,
    shared_options,
    task_options,
)
from trainwright_fleet.benchmark import Measurement, best_ladder, measure_ladder
from trainwright_fleet.config import Rung


@click.group(invoke_without_command=True)
@shared_options
@click.pass_context
def pods(context: click.Context) -> None:
    """List the rented GPU machines (pods), or delete them."""
    if not context.invoked_subcommand:
        _show_pods(context.obj, down=False)


@pods.command()
@shared_options
@click.pass_obj
def down(context: CommandContext) -> int:
    """Fetch finished results, then delete all of this home's pods."""
    remaining = _show_pods(context, down=True)
    return 1 if remaining else 0


def _show_pods(context: CommandContext, *, down: bool) -> int:
    """Print the home's pods and return their number. With `down`, delete them first."""
    has_home = Home.exists(context.settings().home)
    listing = context.run(lambda engine: engine.pods(down=down)) if has_home else []
    if not listing:
        context.emit(listing, "This home has no pods.")
        return 0
    rows = [("provider", "pod", "id", "GPUs", "state", "age", "an hour")]
    for pod in listing:
        age, price = format_duration(pod["seconds"]), format_usd(pod["usd_per_hour"])
        rows.append((pod["provider"], pod["name"], pod["id"], pod["gpu"], pod["state"], age, price))
    text = format_table(rows)
    if down:
        text += "\nThese pods may still cost money. Run this command again, or delete them in the cloud's console."
    context.emit(listing, text)
    if not down:
        context.suggest("delete these pods", "pods", "down")
    return len(listing)


@click.command()
@task_options
@provider_option
@shared_options
@click.pass_obj
def benchmark(context: CommandContext) -> int:
    """Measure a job's time and cost on each type of GPU.

    This rents each kind of pod in `provider.ladder`, and so it costs money. It runs the task's reference job once for
    each base model, and prints a ladder that you can paste into your config.
    """
    measurements = context.run(measure_ladder, many=True)
    ladder = best_ladder(measurements)
    simulated = context.registry.get("provider", context.settings().provider.type).simulated
    report = {
        "simulated": simulated,
        "measures": [
            {**job.rung.model_dump(), "model": job.model, "seconds": job.seconds, "usd": job.usd, "error": job.error}
            for job in measurements
        ],
        "ladder": [rung.model_dump(exclude_none=True) for rung in ladder],
    }
    advice = _ladder_as_toml(ladder) if ladder else "No rung finished every job."
    context.emit(report, f"{_measurement_table(measurements, simulated=simulated)}\n\n{advice}")
    return 0 if ladder else 1


def _measurement_table(measurements: list[Measurement], *, simulated: bool) -> str:
    header = ("GPUs", "cloud", "model", "time", "a job (simulated)" if simulated else "a job", "")
    rows = []
    for job in measurements:
        duration = format_duration(job.seconds) if job.seconds else None
        cost = format_usd(job.usd) if job.usd else None
        rows.append((job.rung.label, job.rung.cloud, job.model, duration, cost, job.error or ""))
    return format_table([header, *rows])


def _ladder_as_toml(ladder: list[Rung]) -> str:
    lines = ["[provider]", "ladder = ["]
    for rung in ladder:
        keys = rung.model_dump(exclude_none=True)
        assignments = ", ".join(f"{key} = {tomlkit.item(value).as_string()}" for key, value in keys.items())
        lines.append(f"    {{ {assignments} }},")
    return "\n".join([*lines, "]"])
