"""How the scripted agents use experiments."""

import json
import tomllib
from collections.abc import Generator
from typing import Any

from trainwright import Task, ToolCall

Script = Generator[ToolCall, str, None]
"""Yields each call, and is sent its reply."""

_MOVES = (("learning_rate", 1 / 3), ("learning_rate", 3), ("steps", 2), ("batch_size", 2), ("temperature", 1.3))


class Notes:
    def __init__(self) -> None:
        self._scores: dict[int, float] = {}

    @property
    def best(self) -> int | None:
        return max(self._scores, key=self._scores.__getitem__, default=None)

    def collect(self) -> Script:
        for result in _read((yield ToolCall("get_results"))).get("results", ()):
            self._scores[result["experiment"]] = result.get("dev_score", -1)

    def submission(self) -> ToolCall:
        return ToolCall("submit_job", {"experiment": self.best} if self.best else {})


def climb(task: Task, job_toml: str) -> Script:
    """The job and its first variation run at once. Each later one changes one setting of the best so far."""
    notes, first = Notes(), {"steps": 12, "batch_size": 32, "learning_rate": 1e-4, "temperature": 1.0}
    first |= tomllib.loads(job_toml)
    tried: list[dict[str, Any]] = []
    started: dict[int, dict[str, Any]] = {}
    settings: dict[str, Any] | None = first
    while settings and len(started) < task.max_jobs:
        tried.append(settings)
        yield ToolCall("write_file", {"path": "job.toml", "content": task.job_toml(**settings)})
        if number := _read((yield ToolCall("run_experiment"))).get("experiment"):
            started[number] = settings
        if len(tried) > 1:
            yield from notes.collect()
        best = started.get(notes.best or 0, first)
        moved = ({**best, key: type(best[key])(float(f"{best[key] * factor:.3g}"))} for key, factor in _MOVES)
        settings = next((one for one in moved if not any(_alike(one, other) for other in tried)), None)
    yield notes.submission()


def _alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return all(abs(one[key] - other[key]) <= 0.05 * other[key] for key, _ in _MOVES)


def _read(reply: str) -> dict[str, Any]:
    """A refusal is plain text."""
    return dict(json.loads(reply)) if reply.startswith("{") else {}
