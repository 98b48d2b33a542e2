"""Combines a training and its evaluation into the one result and the one folder that an episode shows."""

import json
from dataclasses import dataclass
from pathlib import Path

from trainwright.disk import link_tree, write_atomically
from trainwright.jobs.folder import DEV_TRANSCRIPTS, LOG, RESULT, TRAINED, TRAINED_ON, TRANSCRIPTS
from trainwright.jobs.requests import EvalRequest
from trainwright.jobs.result import Result, Trained
from trainwright.tasks.splits import overlap


@dataclass(frozen=True)
class Outcome:
    """The result of one request, and the folder in the home that holds its files."""

    key: str
    result: Result
    folder: Path
    cached: bool = False
    """For a training: whether it was done for another episode."""


def combine_results(training: Outcome, evaluation: Outcome, request: EvalRequest) -> Result:
    """Return the evaluation's scores together with the facts and the cost of the training."""
    costs = (training.result.cost_usd, evaluation.result.cost_usd)
    cost_usd = None if costs[0] is None or costs[1] is None else costs[0] + costs[1]
    trained = training.result.trained
    if trained:
        trained = trained.model_copy(update={"overlap": _overlap(training, trained, evaluation, request)})
    return evaluation.result.model_copy(update={"trained": trained, "cost_usd": cost_usd})


def _overlap(training: Outcome, trained: Trained, evaluation: Outcome, request: EvalRequest) -> float | None:
    trained_on = training.folder / TRAINED_ON
    if trained_on.exists():
        return overlap(request.items, set(json.loads(trained_on.read_bytes())))
    if evaluation.result.trained:  # Both ran in one visit, in which the overlap with these items was measured.
        return evaluation.result.trained.overlap
    return trained.overlap if training.result.simulated else None


def gather_files(training: Outcome, evaluation: Outcome | None, result: Result, target: Path) -> None:
    """Link the weights, metrics, logs and transcripts into an episode's or an experiment's folder."""
    # The training's folder may hold transcripts of another split, which must not be shown in their place.
    link_tree(training.folder, target, exclude=(TRANSCRIPTS, DEV_TRANSCRIPTS, TRAINED))
    logs = [training.folder / LOG]
    if evaluation:
        link_tree(evaluation.folder, target)
        logs.append(evaluation.folder / LOG)
    texts = [log.read_text("utf-8", errors="replace") for log in logs if log.exists()]
    if texts:
        write_atomically(target / LOG, "".join(texts))
    write_atomically(target / RESULT, result.model_dump_json())
