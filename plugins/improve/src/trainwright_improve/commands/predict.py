"""The `predict` command."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from trainwright.commands import CommandContext, print_note, shared_options
from trainwright_improve.prediction import Answer, answer_questions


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
def command(context: CommandContext, folder: Path, questions: Sequence[str], file: Path | None) -> int:
    """Answer questions with an exported model.

    Each answer is printed on one line. Without QUESTIONS or --file, each line of standard input is a question. A
    question that gets no answer has "error:" and the cause on its line, and the exit code is then 1.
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
    answers = predictions.answers
    context.emit(asdict(predictions), "\n".join(map(_line_of, answers)))
    if predictions.score is not None:
        graded = sum(answer.score is not None for answer in answers)
        print_note(f"score {predictions.score:.3f} on {graded} known answers")
    errors = [f"error: question {number}: {answer.error}" for number, answer in enumerate(answers, 1) if answer.error]
    for error in errors:
        print_note(error)
    return 1 if errors else 0


def _line_of(answer: Answer) -> str:
    return f"error: {answer.error}" if answer.answer is None else " ".join(answer.answer.split())
