"""Splits a job's metrics by stage, and reduces each stage's steps to a curve that is small enough to draw."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from trainwright import JobSettings, StoredStage

MAX_CURVE_POINTS = 300


class StageCurve(TypedDict):
    """One stage of a job, with what it has recorded."""

    number: int
    method: str
    settings: dict[str, Any]
    """The stage's keys, except its method."""
    steps_run: int
    metric: Literal["loss", "reward"]
    steps_per_point: int
    """How many consecutive steps each point is the mean of."""
    steps: list[int]
    """The last step of each point, counted from the start of the stage."""
    values: list[float]
    rubric: dict[str, list[float]]


def stage_curves(settings: JobSettings | None, metrics: Sequence[Mapping[str, Any]]) -> list[StageCurve]:
    """Return a curve for each stage of a job. `metrics` holds the lines of the job's metrics.jsonl."""
    if settings is None:
        return []
    curves, earlier_steps = [], 0
    for number, stage in enumerate(settings.stages, 1):
        lines = [line for line in metrics if line.get("stage", 1) == number]
        curves.append(_stage_curve(number, stage, lines, earlier_steps))
        # A stage's step numbers begin after all the planned steps of the stages before it, even if those ended early.
        earlier_steps += stage.steps
    return curves


def _stage_curve(number: int, stage: StoredStage, lines: Sequence[Mapping[str, Any]], earlier_steps: int) -> StageCurve:
    # GRPO may record a loss too, but that number does not show progress.
    has_loss = stage.method != "grpo" and all("loss" in line for line in lines)
    metric: Literal["loss", "reward"] = "loss" if has_loss else "reward"
    size = max(1, math.ceil(len(lines) / MAX_CURVE_POINTS))
    points = [lines[start : start + size] for start in range(0, len(lines), size)]
    rubric_names = (
        [name for name in lines[0]["rubric"] if all(name in line["rubric"] for line in lines)] if lines else []
    )
    return StageCurve(
        number=number,
        method=stage.method,
        settings=stage.model_dump(exclude={"method"}),
        steps_run=lines[-1]["step"] - earlier_steps if lines else 0,
        metric=metric,
        steps_per_point=size,
        steps=[point[-1]["step"] - earlier_steps for point in points],
        values=[statistics.fmean(line[metric] for line in point) for point in points],
        rubric={
            name: [statistics.fmean(line["rubric"][name] for line in point) for point in points]
            for name in rubric_names
        },
    )
