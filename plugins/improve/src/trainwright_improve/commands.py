"""Commands for getting a better small model, and using it."""

import contextlib
import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from trainwright import Engine
from trainwright.cli.context import CommandContext
from trainwright.cli.options import agent_options, provider_option, seed_option, shared_options, task_options
from trainwright.cli.reports import experiment_rows
from trainwright.cli.terminal import format_table, format_usd, print_note
from trainwright_improve import exported, improving
from trainwright_improve.improving import USUAL_JOBS


@click.command()
@task_options
@click.option("--budget", type=click.FloatRange(min=0), metavar="USD", help="The most to spend.  [default: 2]")
@click.option("--max-jobs", type=click.IntRange(1, 100), help=f"[default: the task's, or {USUAL_JOBS}]")
@agent_options
@provider_option
@seed_option
@shared_options
@click.pass_obj
def improve(call: CommandContext, budget: float | None, max_jobs: int | None) -> None:
    """Experiment on a task, and keep the best model."""
    if budget is not None and not math.isfinite(budget):
        raise click.UsageError("--budget takes a number of dollars")
    found = call.run(lambda engine: improving.improve(engine, engine.task(), budget_usd=budget, max_jobs=max_jobs))
    call.emit(found, _report(found))


def _report(found: Mapping[str, Any]) -> str:
    rows: list[tuple[str, object]] = [("episode", found["id"] + " (simulated)" * found["simulated"])]
    rows += experiment_rows(found)
    if found["post_ci"]:
        items = f"{found['eval_items']} {found['split']} items"
        rows += [
            ("base model", f"{found['best_pre']:.3f} on {items}"),
            ("trained", "{:.3f}, 95% interval {:.3f} to {:.3f}".format(found["post"], *found["post_ci"])),
            ("gain", "{:+.3f}, 95% interval {:+.3f} to {:+.3f}".format(found["uplift"], *found["uplift_ci"])),
        ]
    rows += [(name, found[name]) for name in ("adapter", "job") if found[name]]
    rows.append(("episode's cost", format_usd(found["cost_usd"])))
    if found["improved"]:
        verdict = f"Keep it with: trainwright export model {found['id']} DIR" if found["adapter"] else ""
    elif found["post_ci"]:
        verdict = "Nothing beat the base model: the gain's interval does not lie above zero."
    else:
        verdict = f"Nothing beat the base model: no job finished ({found['error'] or found['status']})."
    return f"{format_table(rows)}\n{verdict}".rstrip()


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("questions", nargs=-1)
@click.option("--file", type=click.Path(path_type=Path), help="Lines of text, JSON Lines, or a file like the task's.")
@shared_options
@click.pass_obj
def predict(call: CommandContext, folder: Path, questions: Sequence[str], file: Path | None) -> None:
    """Answer questions with an exported model, one answer on each line.

    Without QUESTIONS or --file, each line of standard input is one.
    """
    if questions and file:
        raise click.UsageError("give questions or --file, not both")
    if not questions and not file:
        if sys.stdin.isatty():
            raise click.UsageError("give questions, --file, or lines on standard input")
        questions = [line.strip() for line in sys.stdin if line.strip()]
    with contextlib.redirect_stdout(sys.stderr):  # An evaluator prints what belongs in a job's log.
        found = call.run(lambda engine: exported.predict(engine, folder, file or questions))
    call.emit(found, "\n".join(" ".join((answer["answer"] or "").split()) for answer in found["answers"]))
    if found["score"] is not None:
        print_note(
            f"score {found['score']:.3f} on {sum(a['score'] is not None for a in found['answers'])} known answers"
        )


@click.command("export model")
@click.argument("id")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--merged", is_flag=True, help="All the weights, so that it needs no base model.")
@shared_options
@click.pass_obj
def export_model(call: CommandContext, id: str, folder: Path, merged: bool) -> None:
    """An episode's trained model, with its prompt, dialect and tools."""

    async def work(engine: Engine) -> None:
        exported.export_model(engine, id, folder, merged=merged)

    call.run(work)
    hint = f'trainwright predict {shlex.quote(str(folder))} "Your question"'
    call.emit({"path": str(folder.resolve())}, f"Wrote {folder}. Try: {hint}")
