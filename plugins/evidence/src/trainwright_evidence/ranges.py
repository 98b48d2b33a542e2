"""The range of the values that an episode's reward, score and uplift could have, which an interval must allow for."""

import contextlib
from collections.abc import Iterator, Sequence

from trainwright import Episode, Fault, Result, Reward, Trained, TrainwrightError
from trainwright_evidence.estimates import Metric


def possible_range(episodes: Sequence[Episode], reward: Reward, metric: Metric) -> tuple[float, float]:
    """Return the lowest and the highest value of a metric for episodes like these, which all have the same task."""
    if metric == "post":
        return 0.0, 1.0
    if metric == "uplift":
        best_pre = next((episode.best_pre for episode in episodes if episode.best_pre is not None), 0.0)
        return -best_pre, 1 - best_pre
    # A reward is any function of the record, so it is tried on the worst and the best ways in which an episode can end.
    example = next((episode for episode in episodes if episode.passed), episodes[0])
    rewards = [reward.settings.no_submission]
    for record in _extreme_endings(example):
        with contextlib.suppress(TrainwrightError):  # A plugin's term may need something that these records lack.
            rewards.append(reward.apply(record).reward or 0.0)
    return min(rewards), max(rewards)


def _extreme_endings(example: Episode) -> Iterator[Episode]:
    yield example.model_copy(update={"status": "invalid", "settings": None, "result": None})
    yield example.model_copy(update={"status": "job_failed", "result": Result(fault=Fault(kind="job", message=""))})
    items = len(example.baselines[0].scores) if example.baselines else example.task.eval_items
    slowest = Trained(seconds=example.task.limits.train_seconds, tokens=example.task.token_budget)
    for score, trained in ((0.0, slowest), (1.0, Trained(seconds=0, tokens=0))):
        result = Result(scores=(score,) * items, trained=trained)
        yield example.model_copy(update={"status": "completed", "result": result, "submissions": ((),)})
