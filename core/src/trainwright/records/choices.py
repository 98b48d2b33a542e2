"""Summarises what an agent chose for each kind of task as its training went on."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainwright.jobs.settings import JobSettings
from trainwright.records.episode import Episode
from trainwright.tasks.task import SFT, Task

_CHOICES = ("stages", "steps_percent", "learning_rate", "rank", "rubric")
_PERIODS = 4


def choice_columns(episode: Episode) -> dict[str, Any]:
    """Return the columns that `summarise_choices` needs in an episode's row, besides its job's learning rate."""
    columns: dict[str, Any] = dict.fromkeys(("job/stages", "job/steps_percent", "job/rank", "job/rubric"))
    if settings := episode.settings:
        columns = {
            "job/stages": "+".join(stage.method for stage in settings.stages),
            "job/steps_percent": round(100 * settings.steps / episode.task.limits.max_steps),
            "job/rank": settings.prime_rl.get("trainer.model.lora.rank"),
            "job/rubric": _describe_rubric(settings),
        }
    return {"task_kind": _kind_of(episode.task), **columns}


def summarise_choices(rows: Iterable[Mapping[str, Any]], steps: int) -> list[dict[str, Any]]:
    """Return the table of `Archive.choices`, from the rows of the training episodes of a run's `steps` steps."""
    period_steps = -(-steps // _PERIODS)
    periods: dict[tuple[str, int], list[Mapping[str, Any]]] = defaultdict(list)
    for row in rows:
        if row["reward"] is not None:
            # A row that was stored by an earlier release has no kind.
            periods[row.get("task_kind", row["task"]), (row["step"] - 1) // period_steps].append(row)
    return [
        {
            "task_kind": kind,
            "first_step": period * period_steps + 1,
            "last_step": min(steps, (period + 1) * period_steps),
            "episodes": len(members),
            "mean_reward": statistics.fmean(row["reward"] for row in members),
            **{key: value for name in _CHOICES for key, value in _commonest(name, members).items()},
        }
        for (kind, period), members in sorted(periods.items())
    ]


def _commonest(name: str, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    counts = Counter(value for row in rows if (value := row.get(f"job/{name}")) is not None)
    if not counts:
        return {name: None, f"{name}_share": None}
    ((value, count),) = counts.most_common(1)
    return {name: value, f"{name}_share": count / counts.total()}


def _kind_of(task: Task) -> str:
    methods = " or ".join(task.methods)
    if task.demonstration_noise and SFT in task.methods:
        methods += ", mostly wrong demonstrations" if task.demonstration_noise > 0.5 else ", some wrong demonstrations"
    return f"{methods}, {task.models[0].name.rpartition('/')[2]}"


def _describe_rubric(settings: JobSettings) -> str | None:
    rubrics = [rubric for stage in settings.stages if (rubric := getattr(stage, "rubric", None))]
    return ", ".join(f"{name} {weight:g}" for name, weight in sorted(rubrics[0].items())) if rubrics else None
