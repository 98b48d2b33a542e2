"""The command `tinker-checkpoints`."""

import contextlib
from typing import Any

import click

from trainwright import Archive, Engine, TrainwrightError
from trainwright.commands import CommandContext, format_number, format_table, format_usd, shared_options
from trainwright_tinker.account import check_key
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.trainer import TinkerTrainer


@click.command("tinker-checkpoints")
@click.argument("run", required=False)
@click.option("--keep", type=click.IntRange(min=0), metavar="N", help="Delete all but the run's latest N checkpoints.")
@shared_options
@click.pass_obj
def tinker_checkpoints(context: CommandContext, run: str | None, keep: int | None) -> None:
    """List or delete the checkpoints that are stored on Tinker.

    Without RUN, this lists the checkpoints of every run. It also adds the cost of storing them so far to the ledger.
    """
    if keep is not None and run is None:
        raise click.UsageError("--keep needs the run whose checkpoints are to be deleted, or `latest`")
    with Archive(context.settings().home) as archive:
        runs = [archive.run(name) for name in ([run] if run else [each["id"] for each in archive.runs()])]
    on_tinker = [each for each in runs if each["settings"]["outer"]["type"] == TinkerTrainer.name]
    if run and not on_tinker:
        raise TrainwrightError(f"{runs[0]['id']} was not trained on Tinker")

    async def review_all(engine: Engine) -> list[dict[str, Any]]:
        return [await _review(engine, each, keep) for each in on_tinker]

    reports = context.run(review_all) if on_tinker else []
    rows = [("run", "steps on Tinker", "GB", "a month", "deleted")]
    for report in reports:
        steps = ", ".join(map(str, report["steps"])) or "none"
        size, cost = format_number(report["gigabytes"], ".2f"), format_usd(report["usd_per_month"])
        rows.append((report["run"], steps, size, cost, f"{report['deleted']} files"))
    context.emit(reports, format_table(rows) if reports else "This home has no run on Tinker.")


async def _review(engine: Engine, run: dict[str, Any], keep: int | None) -> dict[str, Any]:
    from trainwright_tinker.storage import RunStorage

    check_key()
    table = run["settings"]["outer"]
    if engine.settings.outer.type == TinkerTrainer.name:
        table |= engine.settings.outer.model_dump(include=set(TinkerTrainer.free_on_resume))
    config = TinkerConfig(**{key: value for key, value in table.items() if key in TinkerConfig.model_fields})
    folder = engine.home.runs.folder / run["id"]
    storage = RunStorage(engine.home, run["id"], folder, config)
    with contextlib.ExitStack() as stack:
        if keep is not None:  # A run that is being trained holds this lock, and samples from older checkpoints.
            stack.enter_context(engine.home.runs.lock(run["id"]))
        stored = await storage.list()
        storage.book(stored)
        unwanted = () if keep is None else storage.all_but_latest(stored, keep)
        for weights in unwanted:
            await storage.delete(weights)
    kept = [each for each in stored if each not in unwanted]
    is_known = all(each.gigabytes is not None for each in kept)
    gigabytes = sum(each.gigabytes or 0 for each in kept)
    return {
        "run": run["id"],
        "steps": sorted({each.step for each in kept if each.step is not None}),
        "gigabytes": gigabytes if is_known else None,
        "usd_per_month": gigabytes * config.storage_price if is_known or not config.storage_price else None,
        "deleted": len(unwanted),
    }
