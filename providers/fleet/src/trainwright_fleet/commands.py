"""The commands `pods` and `benchmark`."""

import click
import tomlkit

from trainwright import Home
from trainwright.cli.context import CommandContext
from trainwright.cli.options import provider_option, shared_options, task_options
from trainwright.cli.terminal import format_duration, format_table, format_usd
from trainwright_fleet import benchmark as matrix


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
def down(call: CommandContext) -> int:
    """Fetch finished results, then delete all of this home's pods."""
    return int(_show_pods(call, down=True) > 0)


def _show_pods(call: CommandContext, *, down: bool) -> int:
    has_home = Home.exists(call.settings().home)
    found = call.run(lambda engine: engine.pods(down=down)) if has_home else []
    rows = [
        (
            p["provider"],
            p["name"],
            p["id"],
            p["gpu"],
            p["state"],
            format_duration(p["seconds"]),
            format_usd(p["usd_per_hour"]),
        )
        for p in found
    ]
    table = format_table([("provider", "pod", "id", "GPUs", "state", "age", "an hour"), *rows])
    warning = "\nThese may still cost money. Run this again, or delete them in the cloud's console." * down
    call.emit(found, table + warning if found else "This home has no pods.")
    return len(found)


@click.command()
@task_options
@provider_option
@shared_options
@click.pass_obj
def benchmark(call: CommandContext) -> int:
    """Time a task's reference job on each rung and base model. It rents pods."""
    measures = call.run(matrix.benchmark, many=True)
    ladder, simulated = (
        matrix.best_ladder(measures),
        call.registry.get("provider", call.settings().provider.type).simulated,
    )
    rows = [
        (
            m.rung.label,
            m.rung.cloud,
            m.model,
            m.seconds and format_duration(m.seconds),
            m.usd and format_usd(m.usd),
            m.error or "",
        )
        for m in measures
    ]
    table = format_table([("GPUs", "cloud", "model", "time", "a job" + " (simulated)" * simulated, ""), *rows])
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
