"""Answers questions with an exported model."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trainwright import Attempt, Call, ConfigError, Engine, Family, Item, Limits, Progress, attempt_items
from trainwright_improve.model_folder import Manifest, check_base_model, has_all_weights, longest_context, read_manifest


@dataclass(frozen=True)
class Answer:
    """The model's answer to one question."""

    prompt: str
    score: float | None
    """The answer's grade, or None if the question came without its correct answer."""
    answer: str | None
    """The answer as a person should see it, such as a label in the user's spelling. It is None if there is an error."""
    stop_reason: str
    """The rollout's stop reason, or "blank" for a blank question, which the model is not asked."""
    calls: list[Call]
    reply: str | None = None
    """The model's last message as it wrote it, even if it was cut off."""
    error: str | None = None
    """Why there is no answer."""


@dataclass(frozen=True)
class Predictions:
    """The answers, in the order of the questions. The fields are those of `predict --json`."""

    answers: list[Answer]
    score: float | None
    """The mean over the answers that were graded."""


async def predict(engine: Engine, folder: Path, questions: Iterable[str | Item] | Path) -> dict[str, Any]:
    """Answer questions with the exported model in `folder`, and return the JSON object that `predict --json` prints.

    `questions` holds strings or items, or is the path of a file of questions. An item that has an "answer" is also
    graded. The engine's evaluator serves the model. A question that gets no answer keeps its place, and has an "error".

    Raises ConfigError if there is no question or the folder is not an exported model, and TrainwrightError if an
    adapter's local base model is gone or has changed.
    """
    return asdict(await answer_questions(engine, folder, questions))


async def answer_questions(engine: Engine, folder: Path, questions: Iterable[str | Item] | Path) -> Predictions:
    """Do the work of `predict`, and return the typed result."""
    manifest = read_manifest(folder)
    family = engine.family(manifest.task)
    if isinstance(questions, Path):
        questions = family.questions(questions)
    items = [{"prompt": question} if isinstance(question, str) else question for question in questions]
    asked = {index: item for index, item in enumerate(items) if item["prompt"].strip()}
    if not asked:
        raise ConfigError("there is no question to answer: give at least one")
    if not has_all_weights(folder):
        check_base_model(manifest.model)

    model = _ExportedModel(engine, folder, manifest, family)
    limits = manifest.task.limits
    attempts = await model.attempt(asked, limits)
    # The task's context was sized for its own rows. The model may have room for a longer question.
    too_long = {index: asked[index] for index, attempt in attempts.items() if _filled_the_context(attempt)}
    if too_long and (wider := model.wider_limits(list(too_long.values()))):
        limits = wider
        attempts |= await model.attempt(too_long, limits)

    answers = [
        model.answer_of(attempts[index], limits) if index in attempts else _blank(item)
        for index, item in enumerate(items)
    ]
    scores = [answer.score for answer in answers if answer.score is not None]
    return Predictions(answers, statistics.fmean(scores) if scores else None)


@dataclass(frozen=True)
class _ExportedModel:
    engine: Engine
    folder: Path
    manifest: Manifest
    family: Family

    async def attempt(self, items: dict[int, Item], limits: Limits) -> dict[int, Attempt]:
        """Load the model and let it attempt the items. The attempts have the same keys as the items."""

        def report_progress(done: int) -> None:
            self.engine.on_progress("", Progress(stage="answering", step=done, steps=len(items)))

        manifest = self.manifest
        async with self.engine.evaluator.serve(manifest.model, self.folder.resolve(), limits) as serving:
            # With a longer context, fewer questions are answered at once, so that they take no more memory.
            concurrency = serving.concurrency * manifest.task.limits.context_tokens // limits.context_tokens
            serving = replace(serving.for_model(manifest.model, self.engine.registry), concurrency=max(1, concurrency))
            attempts = await attempt_items(self.family, list(items.values()), manifest.rules, serving, report_progress)
        return dict(zip(items, attempts, strict=True))

    def wider_limits(self, items: Sequence[Item]) -> Limits | None:
        """Return limits with as much of the model's context as these items can need, or None if it has no more."""
        limits = self.manifest.task.limits
        longest = longest_context(self.folder, self.manifest.model)
        if longest is None or longest <= limits.context_tokens:
            return None
        # A token is at least one byte, and an item's JSON holds its question and any earlier turns.
        needed = limits.context_tokens + limits.max_tokens + max(len(json.dumps(item)) for item in items)
        return limits.model_copy(update={"context_tokens": min(longest, needed)})

    def answer_of(self, attempt: Attempt, limits: Limits) -> Answer:
        rollout = attempt.rollout
        stop_reason = "context" if _filled_the_context(attempt) else rollout.stop_reason
        answer = self._read(rollout.answer) if rollout.answer and stop_reason == "answer" else None
        score = None
        if "answer" in attempt.item:
            graded = rollout if stop_reason == rollout.stop_reason else replace(rollout, answer=None)
            score = Attempt(attempt.item, graded).score(self.family)
        return Answer(
            prompt=attempt.item["prompt"],
            score=score,
            answer=answer,
            stop_reason=stop_reason,
            calls=list(rollout.calls),
            reply=rollout.turns[-1].text if rollout.turns else None,
            error=None if answer else _cause(stop_reason, limits, began_reply=bool(rollout.turns)),
        )

    def _read(self, reply: str) -> str | None:
        """Return the answer that a reply gives, or None if it gives none."""
        if self.manifest.format == 1:
            answer: str | None = reply
        else:
            answer = self.manifest.labels.get(reply) or self.family.read_answer(reply)
        return answer if answer and answer.strip() else None


def _filled_the_context(attempt: Attempt) -> bool:
    """Return whether the context ended an attempt. A label that was cut off in this way would only be a guess."""
    rollout = attempt.rollout
    if rollout.stop_reason == "context":
        return True
    return bool(rollout.turns) and rollout.turns[-1].stop_reason == "context" and not rollout.turns[-1].calls


def _cause(stop_reason: str, limits: Limits, *, began_reply: bool) -> str:
    match stop_reason:
        case "context" if began_reply:
            return f"the reply was cut off, because the model's context of {limits.context_tokens} tokens is full"
        case "context":
            return f"the question is too long for the model's context of {limits.context_tokens} tokens"
        case "max_tokens":
            return f"the reply was cut off at the limit of {limits.max_tokens} tokens (max_tokens)"
        case "max_turns":
            return f"the model reached the limit on turns without answering (max_turns is {limits.max_turns})"
        case _:
            return "the model's reply has no answer in it"


def _blank(item: Item) -> Answer:
    return Answer(item["prompt"], score=None, answer=None, stop_reason="blank", calls=[], error="the question is blank")
