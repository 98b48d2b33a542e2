"""Scores an untrained model, or the model of a finished episode, on any split."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from trainwright.episodes.services import Services
from trainwright.errors import InfrastructureFault, OverBudget, TrainwrightError
from trainwright.jobs.folder import DEV_TRANSCRIPTS, TRANSCRIPTS
from trainwright.jobs.result import Progress, Result
from trainwright.json_lines import read_json_lines
from trainwright.records.episode import Episode
from trainwright.scheduler.outcome import Outcome, combine_results
from trainwright.store.ledger import Payer
from trainwright.stored import Stored
from trainwright.tasks.family import Item, Split
from trainwright.tasks.task import Model, Task


class GradedAnswer(Stored):
    """A model's final answer to one item, and its score."""

    item: Item
    answer: str | None
    stop_reason: str
    score: float


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on the items of a split. A simulated evaluation has no `answers`."""

    result: Result
    answers: tuple[GradedAnswer, ...]


def read_answers(folder: Path, split: Split) -> tuple[GradedAnswer, ...]:
    """Return the answers in the transcripts of an episode's or an experiment's folder, in the order of the items."""
    path = folder / (DEV_TRANSCRIPTS if split == "dev" else TRANSCRIPTS)
    return tuple(GradedAnswer(**line) for line in read_json_lines(path))


async def score_base_model(
    services: Services, task: Task, model: Model, split: Split, max_items: int | None
) -> Evaluation:
    jobs, model = services.jobs, await services.baselines.pinned(model)
    request = await jobs.eval_request(task, model, split, max_items)
    report = functools.partial(_report, services, "", f"untrained model on {split}")
    with jobs.requester(Payer(budget=services.settings.budget), report) as requester:
        return _evaluation_of(await jobs.evaluate(requester, request), split)


async def score_episode(services: Services, episode: Episode, split: Split) -> Evaluation:
    if episode.status != "completed":
        raise TrainwrightError(f"{episode.id} has no model to score: it is {episode.status}")
    jobs, recipe = services.jobs, services.home.episodes.recipe(episode)
    request = await jobs.eval_request(episode.task, recipe.model, split)
    report = functools.partial(_report, services, episode.id, f"trained model on {split}")
    with jobs.requester(Payer(budget=services.settings.budget), report) as requester:
        training = await jobs.train(requester, jobs.train_request(recipe), then=request)
        _raise_if_failed(training.result, split)
        evaluation = await jobs.evaluate(requester, request, training)
    return _evaluation_of(replace(evaluation, result=combine_results(training, evaluation, request)), split)


def _evaluation_of(outcome: Outcome, split: Split) -> Evaluation:
    _raise_if_failed(outcome.result, split)
    return Evaluation(outcome.result, read_answers(outcome.folder, split))


def _raise_if_failed(result: Result, split: Split) -> None:
    if result.fault:
        error = OverBudget if result.fault.kind == "over_budget" else InfrastructureFault
        raise error(f"the model could not be scored on the {split} split: {result.fault.message}")


def _report(services: Services, episode: str, subject: str, progress: Progress) -> None:
    services.on_progress(episode, progress.model_copy(update={"stage": f"{subject}: {progress.stage}"}))
