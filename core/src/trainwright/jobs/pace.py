"""Notices early that a job will not finish within its time limit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainwright.jobs.settings import Stage

_FIRST_STEP_MARGIN = 2.0
"""A stage's first step includes warming up, so on its own it must be this much too slow."""


class _Start(NamedTuple):
    """A stage's first step in this process, with the job's clock before and after it."""

    step: int
    began: float
    ended: float


class Pace:
    """Follows the steps of one training."""

    def __init__(self, stages: Sequence[Stage], limit_seconds: float) -> None:
        self._stages = stages
        self._limit = limit_seconds
        self._starts: dict[int, _Start] = {}

    def warning(self, line: Mapping[str, Any], step_began: float) -> str | None:
        """Take a line of metrics.jsonl, and return a warning if the line's stage alone will pass the limit."""
        number, step, now = line.get("stage", 1), line["step"], line["seconds"]
        start = self._starts.setdefault(number, _Start(step, step_began, now))
        if step > start.step:
            seconds_a_step = (now - start.ended) / (step - start.step)
        else:
            seconds_a_step = (now - step_began) / _FIRST_STEP_MARGIN
        steps_left = sum(stage.steps for stage in self._stages[:number]) - step
        stage_seconds = getattr(self._stages[number - 1], "max_seconds", None) or math.inf
        needed = min(now + steps_left * seconds_a_step, start.began + stage_seconds)
        if needed <= self._limit:
            return None
        return (
            f"at this pace the job needs {needed:.0f} s or more, and it will be stopped at its limit of "
            f"{self._limit:g} s. Give it fewer steps, or raise the task's train_seconds"
        )
