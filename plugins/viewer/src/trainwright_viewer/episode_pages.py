"""An episode, and one item of its evaluation before and after training."""

import json
from pathlib import Path
from typing import Any

from trainwright import Archive, Baseline, Episode, TrainwrightError
from trainwright_viewer.files import Files, differences

_TRANSCRIPTS, _METRICS = "hidden_eval.jsonl", "metrics.jsonl"
_LOG_CHARACTERS = 20_000


def episode_page(archive: Archive, id: str) -> dict[str, Any]:
    episode, files = archive.episode(id), Files(archive.path)
    folder, summary, job = Path(episode.path), episode.summary(), files.job(episode)
    del summary["path"]
    for row, experiment in zip(summary["experiments"], episode.experiments, strict=True):
        curve = files.lines(folder / "experiments" / str(experiment.number) / _METRICS)
        row |= {"settings": experiment.settings.model_dump(), "curve": curve}
    prompts = [transcript["item"]["prompt"][:300] for transcript in files.lines(folder / _TRANSCRIPTS)]
    return {
        "episode": summary,
        "trained_at": _step_of(archive, episode),
        "weights": episode.reward_settings.weights,
        "baselines": {baseline.model.name: baseline.mean for baseline in episode.baselines},
        "messages": files.lines(folder / "trajectory.jsonl"),
        "files": job,
        "diff": differences(json.loads(files.text(folder / "first_files.json") or "{}"), job),
        "probes": [[problem.model_dump() for problem in problems] for problems in episode.submissions],
        "curve": files.lines(folder / _METRICS),
        "log": files.text(folder / "job.log")[-_LOG_CHARACTERS:],
        "items": [
            {"index": index, "before": before, "after": after, "prompt": prompts[index] if prompts else None}
            for index, (before, after) in enumerate(_scores(episode))
        ],
    }


def item_page(archive: Archive, id: str, index: int) -> dict[str, Any]:
    if not 0 <= index < len(pages := item_pages(archive, id)):
        raise TrainwrightError(f"{id[:80]} has no transcript of item {index}")
    return pages[index]


def item_pages(archive: Archive, id: str) -> list[dict[str, Any]]:
    episode, files = archive.episode(id), Files(archive.path)
    if not (baseline := _baseline(episode)):
        return []
    before = files.lines(archive.path / "jobs" / baseline.key / _TRANSCRIPTS)
    about = {name: episode.summary()[name] for name in ("id", "split", "base_model", "cached", "scripted", "simulated")}
    return [
        {"episode": about, "index": index, "before": before[index] if before else None, "after": after}
        for index, after in enumerate(files.lines(Path(episode.path, _TRANSCRIPTS)))
    ]


def _baseline(episode: Episode) -> Baseline | None:
    """Of the model that was trained."""
    chosen = episode.settings and episode.settings.base_model
    return next((baseline for baseline in episode.baselines if baseline.model.name == chosen), None)


def _scores(episode: Episode) -> list[tuple[float, float]]:
    baseline, after = _baseline(episode), episode.result and episode.result.scores
    return list(zip(baseline.scores, after, strict=True)) if baseline and after else []


def _step_of(archive: Archive, episode: Episode) -> int | None:
    """In an asynchronous run it can be later than the step in which the episode began."""
    steps = archive.steps(episode.run) if episode.run else []
    return next((step["step"] for step in steps if episode.id in (*step["episode_ids"], *step["held_out_ids"])), None)
