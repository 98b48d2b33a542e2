"""Builds the data for an episode's page."""

import json
from pathlib import Path
from typing import Any, TypedDict

from trainwright import Archive, Episode
from trainwright_viewer.files import FileDiff, HomeFiles, diff_files
from trainwright_viewer.improve_pages import has_improve_page
from trainwright_viewer.item_pages import ItemScores, item_scores
from trainwright_viewer.stages import StageCurve, stage_curves

_METRICS_FILE = "metrics.jsonl"
_MAX_LOG_CHARACTERS = 20_000


class EpisodePage(TypedDict):
    episode: dict[str, Any]
    """The episode's summary. Each experiment in it also has its `base_model` and its `stages`."""
    trained_at: int | None
    """The outer step that used the episode."""
    run: dict[str, Any] | None
    """The `id` and the `state` of the episode's run."""
    is_improvement: bool
    """Whether `improve` played the episode and stored a result."""
    costs: list[dict[str, Any]]
    """The ledger's sums. Unlike the episode's `cost_usd`, they keep real and simulated dollars apart."""
    weights: dict[str, float]
    """The weight of each reward term."""
    baselines: dict[str, float]
    """The untrained score of each base model."""
    messages: list[dict[str, Any]]
    """The agent's conversation."""
    files: dict[str, str]
    diff: list[FileDiff]
    """The agent's changes to the files that it started with."""
    probes: list[list[dict[str, Any]]]
    """The problems that validation found in each submission."""
    stages: list[StageCurve]
    """The stages of the submitted job."""
    log: str
    items: list[ItemScores]


def episode_page(archive: Archive, episode_id: str) -> EpisodePage:
    episode = archive.episode(episode_id)
    files = HomeFiles(archive.path)
    folder = Path(episode.path)
    summary = summary_without_path(episode)
    for row, experiment in zip(summary["experiments"], episode.experiments, strict=True):
        metrics = files.read_json_lines(folder / "experiments" / str(experiment.number) / _METRICS_FILE)
        row["base_model"] = experiment.settings.base_model
        row["stages"] = stage_curves(experiment.settings, metrics)
    starter_files = json.loads(files.read_text(folder / "first_files.json") or "{}")
    job_files = files.read_job(episode)
    return EpisodePage(
        episode=summary,
        trained_at=_step_that_used(archive, episode),
        run={"id": episode.run, "state": archive.run(episode.run)["state"]} if episode.run else None,
        is_improvement=has_improve_page(archive, episode.id),
        costs=archive.costs(episode=episode.id),
        weights=episode.reward_settings.weights,
        baselines={baseline.model.name: baseline.mean for baseline in episode.baselines},
        messages=files.read_json_lines(folder / "trajectory.jsonl"),
        files=job_files,
        diff=diff_files(starter_files, job_files),
        probes=[[problem.model_dump() for problem in problems] for problems in episode.submissions],
        stages=stage_curves(episode.settings, files.read_json_lines(folder / _METRICS_FILE)),
        log=files.read_text(folder / "job.log")[-_MAX_LOG_CHARACTERS:],
        items=item_scores(files, episode),
    )


def summary_without_path(episode: Episode) -> dict[str, Any]:
    """Return the episode's summary without its local path, which a shared report must not reveal."""
    summary = episode.summary()
    del summary["path"]
    return summary


def _step_that_used(archive: Archive, episode: Episode) -> int | None:
    """Return the outer step that lists the episode. In an asynchronous run, the episode may have begun earlier."""
    if not episode.run:
        return None
    for step in archive.steps(episode.run):
        if episode.id in step["episode_ids"] or episode.id in step["held_out_ids"]:
            return int(step["step"])
    return None
