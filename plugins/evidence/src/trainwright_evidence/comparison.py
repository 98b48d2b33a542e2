"""Compares two agents on paired episodes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trainwright import Checkpoint, Engine, Episode, Reward, Task
from trainwright_evidence.agents import resolve_agent
from trainwright_evidence.estimates import (
    METRICS,
    Means,
    Metric,
    Sample,
    TaskSample,
    estimate_means,
    paired_sample,
    pseudo_values,
)
from trainwright_evidence.evaluation import Evaluation, run_episodes, summarise
from trainwright_evidence.ranges import possible_range


@dataclass(frozen=True)
class TaskDifference(Means):
    """The second agent's means minus the first agent's, on one task."""

    task: str


@dataclass(frozen=True)
class Difference(Means):
    """The second agent's means minus the first agent's, over all tasks."""

    tasks: list[TaskDifference]


@dataclass(frozen=True)
class Comparison:
    """Two agents' scores and their difference. The fields are those of `compare --json`."""

    first: Evaluation
    second: Evaluation
    difference: Difference


async def compare(
    engine: Engine,
    first: str | Checkpoint,
    second: str | Checkpoint,
    tasks: Sequence[Task],
    *,
    episodes: int = 16,
    training_seed: int | None = None,
) -> dict[str, Any]:
    """Evaluate two agents, and estimate the second agent's scores minus the first agent's.

    The difference is taken within pairs of episodes that have the same task, seeds and items. The arguments and the
    errors are those of `evaluate`.
    """
    return asdict(await compare_agents(engine, first, second, tasks, episodes, training_seed))


async def compare_agents(
    engine: Engine,
    first: str | Checkpoint,
    second: str | Checkpoint,
    tasks: Sequence[Task],
    episodes: int,
    training_seed: int | None,
) -> Comparison:
    """Do the work of `compare`, and return the typed result."""
    # Both names are looked up now, so that a mistake in the second is found before the first agent is paid for.
    first, second = resolve_agent(engine, first), resolve_agent(engine, second)
    first_episodes = await run_episodes(engine, first, tasks, episodes, training_seed)
    second_episodes = await run_episodes(engine, second, tasks, episodes, training_seed)
    samples = [
        _paired_differences(of_first, of_second, engine.reward)
        for of_first, of_second in zip(first_episodes.by_task, second_episodes.by_task, strict=True)
    ]
    by_task = [
        TaskDifference(**vars(estimate_means([sample])), task=task.name)
        for task, sample in zip(tasks, samples, strict=True)
    ]
    difference = Difference(**vars(estimate_means(samples)), tasks=by_task)
    return Comparison(summarise(engine, first_episodes), summarise(engine, second_episodes), difference)


def _paired_differences(first: Sequence[Episode], second: Sequence[Episode], reward: Reward) -> TaskSample:
    """Subtract the pseudo-values within each pair of episodes. A pair counts only if both episodes have the metric."""
    return {metric: _differences_in(metric, first, second, reward) for metric in METRICS}


def _differences_in(metric: Metric, first: Sequence[Episode], second: Sequence[Episode], reward: Reward) -> Sample:
    pairs = []
    for first_episode, second_episode in zip(first, second, strict=True):
        first_values = pseudo_values(first_episode, reward, metric)
        second_values = pseudo_values(second_episode, reward, metric)
        if first_values and second_values:
            pairs.append((first_values, second_values))
    return paired_sample(pairs, *possible_range([*first, *second], reward, metric))
