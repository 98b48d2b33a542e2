"""Builds the data for an episode's page, and for the page that shows one item before and after training."""

import json
from pathlib import Path
from typing import Any, TypedDict

from trainwright import Archive, Baseline, Episode, TrainwrightError
from trainwright_viewer.files import FileDiff, HomeFiles, diff_files
from trainwright_viewer.stages import StageCurve, stage_curves

_TRANSCRIPTS_FILE = "hidden_eval.jsonl"
_METRICS_FILE = "metrics.jsonl"
_MAX_LOG_CHARACTERS = 20_000
_MAX_PROMPT_CHARACTERS = 300
_ITEM_PAGE_EPISODE_FIELDS = ("id", "split", "base_model", "cached", "scripted", "simulated")


class ItemScores(TypedDict):
    """One item's score before and after training."""

    index: int
    before: float
    after: float
    prompt: str | None
    """The start of the item's prompt, or None if the episode stored no transcripts."""


class EpisodePage(TypedDict):
    episode: dict[str, Any]
    """The episode's summary. Each experiment in it also has its `base_model` and its `stages`."""
    trained_at: int | None
    """The outer step that used the episode."""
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


class ItemPage(TypedDict):
    episode: dict[str, Any]
    index: int
    before: dict[str, Any] | None
    """The base model's transcript, if it is stored."""
    after: dict[str, Any]
    """The trained model's transcript."""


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
        weights=episode.reward_settings.weights,
        baselines={baseline.model.name: baseline.mean for baseline in episode.baselines},
        messages=files.read_json_lines(folder / "trajectory.jsonl"),
        files=job_files,
        diff=diff_files(starter_files, job_files),
        probes=[[problem.model_dump() for problem in problems] for problems in episode.submissions],
        stages=stage_curves(episode.settings, files.read_json_lines(folder / _METRICS_FILE)),
        log=files.read_text(folder / "job.log")[-_MAX_LOG_CHARACTERS:],
        items=_item_scores(files, episode),
    )


def summary_without_path(episode: Episode) -> dict[str, Any]:
    """Return the episode's summary without its local path, which a shared report must not reveal."""
    summary = episode.summary()
    del summary["path"]
    return summary


def item_page(archive: Archive, episode_id: str, index: int) -> ItemPage:
    """Return the page of one item. Raise TrainwrightError if the episode has no transcript with that index."""
    pages = item_pages(archive, episode_id)
    if not 0 <= index < len(pages):
        raise TrainwrightError(f"episode {episode_id[:80]} has no transcript of item {index}")
    return pages[index]


def item_pages(archive: Archive, episode_id: str) -> list[ItemPage]:
    """Return a page for each item on which the episode's trained model was evaluated."""
    episode = archive.episode(episode_id)
    baseline = _baseline_of_trained_model(episode)
    if baseline is None:
        return []
    files = HomeFiles(archive.path)
    before = files.read_json_lines(archive.path / "jobs" / baseline.key / _TRANSCRIPTS_FILE)
    after = files.read_json_lines(Path(episode.path, _TRANSCRIPTS_FILE))
    summary = episode.summary()
    episode_fields = {name: summary[name] for name in _ITEM_PAGE_EPISODE_FIELDS}
    return [
        ItemPage(episode=episode_fields, index=index, before=before[index] if before else None, after=transcript)
        for index, transcript in enumerate(after)
    ]


def _baseline_of_trained_model(episode: Episode) -> Baseline | None:
    if episode.settings is None:
        return None
    for baseline in episode.baselines:
        if baseline.model.name == episode.settings.base_model:
            return baseline
    return None


def _item_scores(files: HomeFiles, episode: Episode) -> list[ItemScores]:
    baseline = _baseline_of_trained_model(episode)
    if baseline is None or episode.result is None or not episode.result.scores:
        return []
    transcripts = files.read_json_lines(Path(episode.path, _TRANSCRIPTS_FILE))
    prompts = [transcript["item"]["prompt"][:_MAX_PROMPT_CHARACTERS] for transcript in transcripts]
    return [
        ItemScores(index=index, before=before, after=after, prompt=prompts[index] if prompts else None)
        for index, (before, after) in enumerate(zip(baseline.scores, episode.result.scores, strict=True))
    ]


def _step_that_used(archive: Archive, episode: Episode) -> int | None:
    """Return the outer step that lists the episode. In an asynchronous run, the episode may have begun earlier."""
    if not episode.run:
        return None
    for step in archive.steps(episode.run):
        if episode.id in step["episode_ids"] or episode.id in step["held_out_ids"]:
            return int(step["step"])
    return None
