"""A run, and one of its steps."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainwright import Archive, Episode, TrainwrightError
from trainwright_viewer.files import Files, differences

_LISTS = ("episode_ids", "groups", "held_out_ids")


def run_page(archive: Archive, id: str) -> dict[str, Any]:
    run = archive.run(id)
    settings, steps = run.pop("settings"), archive.steps(run["id"])
    scored = {row["id"]: row for part in {step["run"] for step in steps} for row in archive.rewards(part)}

    def bands(step: Mapping[str, Any]) -> dict[str, tuple[float, float] | None]:
        rows = [scored[id] for id in step["episode_ids"] if id in scored]
        terms = [name.removeprefix("reward/") for name in step if name.startswith("reward/")]
        return {
            "mean_reward": _band([row["reward"] for row in rows]),
            "held_out_reward": _band([scored[id]["reward"] for id in step["held_out_ids"] if id in scored]),
            **{name: _band([row[name] for row in rows]) for name in ("post", "uplift")},
            **{f"reward/{name}": _band([row["terms"].get(name) for row in rows]) for name in terms},
        }

    return {
        "run": run,
        "steps": [{k: v for k, v in step.items() if k not in _LISTS} | {"bands": bands(step)} for step in steps],
        "weights": settings["reward"]["weights"],
        "budget": settings["budget"],
        "costs": archive.costs(run["id"]),
        "home_usd": sum(row["usd"] for row in archive.costs() if row["simulated"] == run["simulated"]),
        "others": [other["id"] for other in archive.runs() if other["id"] != run["id"]],
    }


def _band(values: Sequence[float | None]) -> tuple[float, float] | None:
    """From the 10th to the 90th percentile."""
    if len(known := [value for value in values if value is not None]) < 2:
        return None
    low, *_, high = statistics.quantiles(known, n=10, method="inclusive")
    return low, high


def step_page(archive: Archive, id: str, number: int) -> dict[str, Any]:
    run = archive.run(id)
    step = next((step for step in archive.steps(run["id"]) if (step["run"], step["step"]) == (run["id"], number)), None)
    if step is None:
        raise TrainwrightError(f"{run['id']} has no step {number}")
    held_out: dict[str, list[Episode]] = {}
    for episode in map(archive.episode, step["held_out_ids"]):
        held_out.setdefault(episode.task.name, []).append(episode)
    files = Files(archive.path)
    groups = [group | _group(files, list(map(archive.episode, group["episode_ids"]))) for group in step["groups"]]
    groups += [{"held_out": True, "trained": False, **_group(files, episodes)} for episodes in held_out.values()]
    shown = {name: value for name, value in step.items() if name not in _LISTS}
    return {"step": shown, "last": run["steps"], "groups": groups}


def _group(files: Files, episodes: list[Episode]) -> dict[str, Any]:
    """Best first. Files other than job.toml, whose settings are listed, are compared with the best job's."""
    episodes.sort(key=lambda episode: (episode.reward is None, -(episode.reward or 0)))
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    code = {e.id: {k: v for k, v in files.job(e).items() if k != "job.toml"} for e in episodes if e.passed}
    best = next(iter(code.values()), {})
    columns = [
        {name: value for name, value in episode.summary().items() if name != "path"}
        | {
            "advantage": None if episode.reward is None else episode.reward - statistics.fmean(rewards),
            "settings": dict(_flat(episode.settings.model_dump())) if episode.settings else None,
            "code": differences(best, code[episode.id]) if episode.passed else None,
        }
        for episode in episodes
    ]
    return {"episodes": columns}


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
