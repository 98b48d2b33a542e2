"""The metrics of every outer step, whichever trainer made it. docs/guides/training.md lists them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from trainwright.records.episode import Episode
from trainwright.records.step import Group


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def step_metrics(episodes: Sequence[Episode], groups: Sequence[Group]) -> dict[str, float]:
    """Return a step's metrics, without those that no episode has. An episode without a reward counts as `left_out`."""
    scored = [episode for episode in episodes if episode.reward is not None]
    jobs = [(episode, episode.settings) for episode in scored if episode.settings]
    terms = dict.fromkeys(name for episode in scored for name in episode.terms or ())
    models = Counter(settings.base_model for _, settings in jobs)
    staleness = [group.staleness for group in groups if group.trained]
    figures = {
        **{f"reward/{name}": mean((episode.terms or {}).get(name) for episode in scored) for name in terms},
        "validation_rate": mean(episode.passed for episode in scored),
        "job_success_rate": mean(episode.status == "completed" for episode, _ in jobs),
        "post": mean(episode.post for episode in scored),
        "uplift": mean(episode.uplift for episode in scored),
        **{f"base_model/{name}": count / len(jobs) for name, count in models.items()},
        "prime_rl_share": mean(bool(settings.prime_rl) for _, settings in jobs),
        "distinct_jobs": len({episode.job_hash for episode, _ in jobs}),
        "cached_share": mean(episode.cached for episode, _ in jobs),
        "left_out": len(episodes) - len(scored) + sum(group.cut for group in groups),
        "staleness_mean": mean(staleness),
        "staleness_max": max(staleness, default=None),
    }
    return {name: value for name, value in figures.items() if value is not None}
