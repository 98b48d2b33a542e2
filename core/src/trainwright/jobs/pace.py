"""Notices early that a job will not finish within its time limit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trainwright.jobs.settings import Stage

_FIRST_STEP_MARGIN = 2.0
"""A stage's first step includes warming up, so on its own it must be this much too slow."""


class Pace:
    """Follows the steps of one training."""

    def __init__(self, stages: Sequence[Stage], limit_seconds: float) -> None:
        self._stages = stages
        self._limit = limit_seconds
        self._began: dict[int, float] = {}
        self._first_seen: dict[int, tuple[int, float]] = {}
        """For each stage, the first step that ended in this process, and the job's clock then."""

    def warning(self, line: Mapping[str, Any], step_began: float) -> str | None:
        """Take a line of metrics.jsonl, and return a warning if the line's stage alone will pass the limit."""
        number, step, now = line.get("stage", 1), line["step"], line["seconds"]
        first_step, first_time = self._first_seen.setdefault(number, (step, now))
        if step > first_step:
            seconds_a_step = (now - first_time) / (step - first_step)
        else:
            seconds_a_step = (now - step_began) / _FIRST_STEP_MARGIN
        steps_left = sum(stage.steps for stage in self._stages[:number]) - step
        stage_seconds = getattr(self._stages[number - 1], "max_seconds", None) or math.inf
        needed = min(now + steps_left * seconds_a_step, self._began.setdefault(number, step_began) + stage_seconds)
        if needed <= self._limit:
            return None
        return (
            f"at this pace the job needs {needed:.0f} s or more, and it will be stopped at its limit of "
            f"{self._limit:g} s. Give it fewer steps, or raise the task's train_seconds"
        )
