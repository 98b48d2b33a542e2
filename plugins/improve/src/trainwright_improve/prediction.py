"""Answers questions with an exported model."""

import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainwright import Attempt, Call, ConfigError, Engine, Family, Item, Progress, attempt_items
from trainwright_improve.model_folder import check_base_model, has_all_weights, read_manifest


@dataclass(frozen=True)
class Answer:
    """The model's answer to one question."""

    prompt: str
    score: float | None
    """The answer's grade, or None if the question came without its correct answer."""
    answer: str | None
    stop_reason: str
    calls: list[Call]


@dataclass(frozen=True)
class Predictions:
    """The answers, in the order of the questions. The fields are those of `predict --json`."""

    answers: list[Answer]
    score: float | None
    """The mean over the answers that were graded."""


async def predict(engine: Engine, folder: Path, questions: Iterable[str | Item] | Path) -> dict[str, Any]:
    """Answer questions with the exported model in `folder`, and return the JSON object that `predict --json` prints.

    `questions` holds strings or items, or is the path of a file of questions. An item that has an "answer" is also
    graded. The engine's evaluator serves the model. Raises ConfigError if there is no question or the folder is not an
    exported model, and TrainwrightError if an adapter's local base model is gone or has changed.
    """
    return asdict(await answer_questions(engine, folder, questions))


async def answer_questions(engine: Engine, folder: Path, questions: Iterable[str | Item] | Path) -> Predictions:
    """Do the work of `predict`, and return the typed result."""
    manifest = read_manifest(folder)
    family = engine.family(manifest.task)
    if isinstance(questions, Path):
        questions = family.questions(questions)
    items = [{"prompt": question} if isinstance(question, str) else question for question in questions]
    if not items:
        raise ConfigError("there is no question to answer: give at least one")
    if not has_all_weights(folder):
        check_base_model(manifest.model)

    def report_progress(done: int) -> None:
        engine.on_progress("", Progress(stage="answering", step=done, steps=len(items)))

    async with engine.evaluator.serve(manifest.model, folder.resolve(), manifest.task.limits) as serving:
        attempts = await attempt_items(family, items, manifest.rules, serving, report_progress)
    answers = [_answer_of(attempt, family) for attempt in attempts]
    scores = [answer.score for answer in answers if answer.score is not None]
    return Predictions(answers, statistics.fmean(scores) if scores else None)


def _answer_of(attempt: Attempt, family: Family) -> Answer:
    return Answer(
        prompt=attempt.item["prompt"],
        score=attempt.score(family) if "answer" in attempt.item else None,
        answer=attempt.rollout.answer,
        stop_reason=attempt.rollout.stop_reason,
        calls=list(attempt.rollout.calls),
    )
