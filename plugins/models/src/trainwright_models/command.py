"""`trainwright check-model`."""

from dataclasses import asdict
from pathlib import Path

import click

from trainwright import Model, TrainwrightError, installed_call_formats, locate_model
from trainwright.commands import CommandContext, format_table, shared_options
from trainwright_models.checks import ModelReport, check_model


@click.command("check-model")
@click.argument("model")
@click.option("--revision", help="A branch, tag or commit on Hugging Face.")
@shared_options
@click.pass_obj
def check_model_command(context: CommandContext, model: str, revision: str | None) -> int:
    """Check that a base model can be trained and scored.

    MODEL is a Hugging Face id or a folder. The exit code is 1 if the model cannot be used.
    """
    try:
        located = Model(name=locate_model(model, Path()), dialect="compact", revision=revision)
        report = check_model(located, installed_call_formats(context.registry))
    except TrainwrightError as error:
        report = ModelReport(problems=[str(error)])
    ok = not report.problems
    dialect = "native" if report.call_format else "compact"
    rows = [("model", model)]
    if ok:
        rows += [("architecture", str(report.architecture)), ("dialect", dialect)]
    if report.call_format:
        rows.append(("call format", report.call_format))
    rows += [("corrected", text) for text in report.fixes.values()]
    rows += [("note", text) for text in report.notes]
    rows += [("problem", text) for text in report.problems]
    rows.append(("result", "It can be trained and scored." if ok else "It cannot be used."))
    context.emit({"ok": ok, "model": model, "dialect": dialect if ok else None, **asdict(report)}, format_table(rows))
    if ok:
        context.suggest("train it", "run", "--base-model", model)
    return 0 if ok else 1
