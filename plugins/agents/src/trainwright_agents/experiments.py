"""The parts of the scripted agents that run experiments and choose the best one."""

import json
import tomllib
from collections.abc import Generator, Sequence
from typing import Any

from trainwright import Task, ToolCall

Script = Generator[ToolCall, str, None]
"""A generator that yields each tool call, and is sent the tool's reply."""

_JobToml = dict[str, Any]
"""The parsed keys of a job.toml file."""

_DEFAULT_SETTINGS = {"steps": 12, "batch_size": 32, "learning_rate": 1e-4, "temperature": 1.0}
_VARIATIONS = (("learning_rate", 1 / 3), ("learning_rate", 3), ("steps", 2), ("batch_size", 2), ("temperature", 1.3))
"""Each variation multiplies one setting by a factor. They are tried in this order."""


class ExperimentScores:
    """Keeps the dev score of each finished experiment."""

    def __init__(self) -> None:
        self._scores: dict[int, float] = {}

    @property
    def best(self) -> int | None:
        """The number of the experiment with the highest score, or None if no experiment has finished."""
        return max(self._scores, key=lambda number: self._scores[number], default=None)

    def collect(self) -> Script:
        """Call `get_results` and store the scores. An experiment without a score ranks last."""
        reply = yield ToolCall("get_results")
        for result in _parse_reply(reply).get("results", ()):
            self._scores[result["experiment"]] = result.get("dev_score", -1)

    def submit_call(self) -> ToolCall:
        """Return the call that submits the best experiment, or the workspace if no experiment has finished."""
        return ToolCall("submit_job", {"experiment": self.best} if self.best else {})


def hill_climb(task: Task, job_toml: str) -> Script:
    """Run variations of a job as experiments, and submit the best.

    The job and its first variation run at the same time. Each later experiment changes one setting of the best so far.
    """
    scores = ExperimentScores()
    written = tomllib.loads(job_toml)
    last_stage = written.get("stage", [{}])[-1]
    initial: _JobToml = (
        _DEFAULT_SETTINGS | written | {key: last_stage[key] for key in last_stage if key in _DEFAULT_SETTINGS}
    )
    tried: list[_JobToml] = []
    started: dict[int, _JobToml] = {}
    settings: _JobToml | None = initial
    while settings and len(started) < task.max_jobs:
        tried.append(settings)
        yield ToolCall("write_file", {"path": "job.toml", "content": _write_job(task, settings)})
        reply = yield ToolCall("run_experiment")
        if number := _parse_reply(reply).get("experiment"):
            started[number] = settings
        if len(tried) > 1:
            yield from scores.collect()
        best = started.get(scores.best, initial) if scores.best else initial
        settings = _next_variation(best, tried)
    yield scores.submit_call()


def _write_job(task: Task, settings: _JobToml) -> str:
    """Return the text of a job. Its last stage takes the settings that are varied from the top level."""
    if "stage" not in settings:
        return task.job_toml(**settings)
    *earlier, last = settings["stage"]
    inheriting = {key: value for key, value in last.items() if key not in _DEFAULT_SETTINGS}
    return task.job_toml(**settings | {"stage": [*earlier, inheriting]})


def _next_variation(settings: _JobToml, tried: Sequence[_JobToml]) -> _JobToml | None:
    """Return the first variation of `settings` that is unlike all that were tried, or None if there is none."""
    for key, factor in _VARIATIONS:
        rounded = float(f"{settings[key] * factor:.3g}")
        number_type = type(settings[key])  # An integer setting must stay an integer.
        variation = {**settings, key: number_type(rounded)}
        if not any(_within_five_percent(variation, earlier) for earlier in tried):
            return variation
    return None


def _within_five_percent(settings: _JobToml, other: _JobToml) -> bool:
    return all(abs(settings[key] - other[key]) <= 0.05 * other[key] for key, _ in _VARIATIONS)


def _parse_reply(reply: str) -> dict[str, Any]:
    """Parse a tool's JSON reply. A tool that refuses a call replies in plain text, which gives an empty result."""
    return dict(json.loads(reply)) if reply.startswith("{") else {}
