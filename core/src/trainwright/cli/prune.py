"""`trainwright prune`."""

from collections import Counter

import click

from trainwright.cli.context import CommandContext, existing_home
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_table
from trainwright.store import pruning


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@click.option("--keep-best", type=click.IntRange(min=0), metavar="N", help="Keep only the N best models of each task.")
@click.option("--unfinished", is_flag=True, help="Also remove the checkpoints of interrupted jobs.")
@shared_options
@click.pass_obj
def prune(context: CommandContext, dry_run: bool, keep_best: int | None, unfinished: bool) -> None:
    """Free disk space by deleting weights that are not needed.

    This removes the weights of experiments that were not chosen, and of a training run's episodes except its best on
    each task. The models of `run`, `submit` and `improve` stay, unless you pass --keep-best. Records, scores and
    costs are never removed.
    """
    with existing_home(context.settings()) as home:
        pruned = pruning.Pruned((), 0)
        if home:
            pruned = pruning.prune(home, keep_best=keep_best, unfinished=unfinished, dry_run=dry_run)
    counts = Counter(removal.kind for removal in pruned.removals)
    text = "There is nothing to remove. `--keep-best N` would also remove models."
    if counts:
        total = f"{'This would free' if dry_run else 'Freed'} {pruned.freed_bytes / 1e6:,.1f} MB."
        text = f"{format_table([('kind', 'copies'), *counts.items()])}\n{total}"
    removed = [{"kind": removal.kind, "path": str(removal.path)} for removal in pruned.removals]
    context.emit({"dry_run": dry_run, "freed_bytes": pruned.freed_bytes, "removed": removed}, text)
