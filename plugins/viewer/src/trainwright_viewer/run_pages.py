"""Builds the data for a run's page, for its agent's choices, and for the page of one outer step."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from trainwright import Archive, Episode, GrpoStage, JobSettings, TrainwrightError
from trainwright_viewer.episode_pages import summary_without_path
from trainwright_viewer.files import HomeFiles, diff_files

_EPISODE_LIST_FIELDS = ("episode_ids", "groups", "held_out_ids")

Band = tuple[float, float]
"""The 10th and 90th percentiles of a metric over a step's episodes."""


class RunPage(TypedDict):
    run: dict[str, Any]
    steps: list[dict[str, Any]]
    """Each step's metrics and their `bands`. The steps of any run that this run was warm-started from come first."""
    weights: dict[str, float]
    """The weight of each reward term."""
    budget: dict[str, Any]
    costs: list[dict[str, Any]]
    home_costs: list[dict[str, Any]]
    home_usd: float
    """The whole home's spending: simulated dollars for a simulated run, and real dollars otherwise."""
    others: list[str]
    """The ids of the runs that can be overlaid on this run."""


class StepPage(TypedDict):
    step: dict[str, Any]
    last: int
    """The number of the run's last finished step."""
    groups: list[dict[str, Any]]
    """The step's training groups, followed by a group for each held-out task."""


class ChoicesPage(TypedDict):
    run: dict[str, Any]
    choices: list[dict[str, Any]]
    """The rows of `Archive.choices`."""


def choices_page(archive: Archive, run_id: str) -> ChoicesPage:
    run = archive.run(run_id)
    del run["settings"]
    return ChoicesPage(run=run, choices=archive.choices(run["id"]))


def run_page(archive: Archive, run_id: str) -> RunPage:
    run = archive.run(run_id)
    settings = run.pop("settings")
    steps = archive.steps(run["id"])
    scored_episodes: dict[str, dict[str, Any]] = {}
    for source_run in {step["run"] for step in steps}:
        scored_episodes |= {row["id"]: row for row in archive.rewards(source_run)}
    home_costs = archive.costs()
    return RunPage(
        run=run,
        steps=[{**_without_episode_lists(step), "bands": _bands(step, scored_episodes)} for step in steps],
        weights=settings["reward"]["weights"],
        budget=settings["budget"],
        costs=archive.costs(run["id"]),
        home_costs=home_costs,
        home_usd=sum(row["usd"] for row in home_costs if row["simulated"] == run["simulated"]),
        others=[other["id"] for other in archive.runs() if other["id"] != run["id"]],
    )


def _without_episode_lists(step: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in step.items() if name not in _EPISODE_LIST_FIELDS}


def _bands(step: Mapping[str, Any], scored_episodes: Mapping[str, Mapping[str, Any]]) -> dict[str, Band | None]:
    """Return the band of each charted metric. `scored_episodes` holds the rows of `Archive.rewards` by episode id."""
    training = [scored_episodes[id] for id in step["episode_ids"] if id in scored_episodes]
    held_out = [scored_episodes[id] for id in step["held_out_ids"] if id in scored_episodes]
    bands = {
        "mean_reward": _band([row["reward"] for row in training]),
        "held_out_reward": _band([row["reward"] for row in held_out]),
        "post": _band([row["post"] for row in training]),
        "uplift": _band([row["uplift"] for row in training]),
    }
    for metric in step:
        if metric.startswith("reward/"):
            term = metric.removeprefix("reward/")
            bands[metric] = _band([row["terms"].get(term) for row in training])
    return bands


def _band(values: Sequence[float | None]) -> Band | None:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    deciles = statistics.quantiles(known, n=10, method="inclusive")
    return deciles[0], deciles[-1]


def step_page(archive: Archive, run_id: str, number: int) -> StepPage:
    """Return the page of one outer step. Raise TrainwrightError if the run has not finished that step."""
    run = archive.run(run_id)
    step = _find_step(archive, run["id"], number)
    files = HomeFiles(archive.path)
    groups = []
    for group in step["groups"]:
        episodes = [archive.episode(id) for id in group["episode_ids"]]
        groups.append({**group, "episodes": _compare_episodes(files, episodes)})

    held_out_by_task: dict[str, list[Episode]] = {}
    for id in step["held_out_ids"]:
        episode = archive.episode(id)
        held_out_by_task.setdefault(episode.task.name, []).append(episode)
    for episodes in held_out_by_task.values():
        groups.append({"held_out": True, "trained": False, "episodes": _compare_episodes(files, episodes)})
    return StepPage(step=_without_episode_lists(step), last=run["steps"], groups=groups)


def _find_step(archive: Archive, run_id: str, number: int) -> dict[str, Any]:
    for step in archive.steps(run_id):
        if step["run"] == run_id and step["step"] == number:
            return step
    raise TrainwrightError(f"{run_id} has no step {number}")


def _compare_episodes(files: HomeFiles, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """Return a summary of each episode in a group, highest reward first.

    Each summary also has the episode's `advantage`, its job's `settings`, and `code`, a diff against the best job.
    """
    ranked = sorted(episodes, key=lambda episode: (episode.reward is None, -(episode.reward or 0)))
    rewards = [episode.reward for episode in ranked if episode.reward is not None]
    code_by_episode = {episode.id: _job_code(files, episode) for episode in ranked if episode.passed}
    best_code = next(iter(code_by_episode.values()), {})
    by_stage = any(episode.settings and episode.settings.stage for episode in ranked)
    summaries = []
    for episode in ranked:
        summary = summary_without_path(episode)
        summary["advantage"] = None if episode.reward is None else episode.reward - statistics.fmean(rewards)
        summary["settings"] = _job_settings(episode.settings, by_stage) if episode.settings else None
        summary["code"] = diff_files(best_code, code_by_episode[episode.id]) if episode.passed else None
        summaries.append(summary)
    return summaries


def _job_settings(settings: JobSettings, by_stage: bool) -> dict[str, Any]:
    """Return a job's settings by dotted key. With `by_stage`, the keys of a stage begin with its number."""
    if not by_stage:
        return dict(_flatten(settings.model_dump()))
    shared = settings.model_dump(exclude={"stage", *GrpoStage.model_fields})
    stages = {f"stage {number}": stage.model_dump() for number, stage in enumerate(settings.stages, 1)}
    return dict(_flatten(shared | stages))


def _job_code(files: HomeFiles, episode: Episode) -> dict[str, str]:
    """Return the job's files except job.toml, whose settings the page lists one by one."""
    return {name: text for name, text in files.read_job(episode).items() if name != "job.toml"}


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in nested dicts with its dotted key."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
