"""The `predict` command."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from trainwright.commands import CommandContext, print_note, shared_options
from trainwright_improve.prediction import answer_questions


@click.command("predict")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("questions", nargs=-1)
@click.option(
    "--file",
    type=click.Path(path_type=Path),
    help="Read the questions from lines of text, JSON Lines, or a table with the task's columns.",
)
@shared_options
@click.pass_obj
def command(context: CommandContext, folder: Path, questions: Sequence[str], file: Path | None) -> None:
    """Answer questions with an exported model, one answer on each line.

    Without QUESTIONS or --file, each line of standard input is a question.
    """
    if questions and file:
        raise click.UsageError("give questions or --file, not both")
    if not questions and not file:
        if sys.stdin.isatty():
            raise click.UsageError("give questions, --file, or lines on standard input")
        questions = [line.strip() for line in sys.stdin if line.strip()]
    # An evaluator may print its log, but standard output must hold only the answers.
    with contextlib.redirect_stdout(sys.stderr):
        predictions = context.run(lambda engine: answer_questions(engine, folder, file or questions))
    lines = [_on_one_line(answer.answer or "") for answer in predictions.answers]
    context.emit(asdict(predictions), "\n".join(lines))
    if predictions.score is not None:
        graded = sum(answer.score is not None for answer in predictions.answers)
        print_note(f"score {predictions.score:.3f} on {graded} known answers")


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
