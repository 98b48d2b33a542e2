"""Compares two agents on paired episodes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trainwright import Checkpoint, Engine, Episode, Reward, Task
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
from trainwright_evidence.evaluation import AgentEpisodes, Evaluation, run_episodes, summarise
from trainwright_evidence.fixed_job import FixedJob
from trainwright_evidence.players import resolve_player
from trainwright_evidence.random_search import RandomSearch, jobs_worth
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
class SearchWorth:
    """How an agent compares with random searches of every size up to that of `best-of:N`."""

    agent: str
    rewards: list[float]
    """The search's mean reward with 1 job, with 2, and so on."""
    jobs: int
    """The most jobs with which the search does no better than the agent, judging by the means alone."""


@dataclass(frozen=True)
class Comparison:
    """Two agents' scores and their difference. The fields are those of `compare --json`."""

    first: Evaluation
    second: Evaluation
    difference: Difference
    fixed_job: list[str] | None
    """If one side is `best-fixed`, its job followed by its fallbacks."""
    search: SearchWorth | None
    """This is set if one side is `best-of:N`."""


async def compare(
    engine: Engine,
    first: str | Checkpoint,
    second: str | Checkpoint,
    tasks: Sequence[Task],
    *,
    episodes: int = 16,
    training_seed: int | None = None,
    shuffle_facts: bool = False,
) -> dict[str, Any]:
    """Evaluate two agents, and estimate the second agent's scores minus the first agent's.

    The difference is taken within pairs of episodes that have the same task, seeds and items. With `shuffle_facts`, the
    second agent is shown the facts of a random one of the tasks. The other arguments and the errors are those of
    `evaluate`.
    """
    return asdict(
        await compare_agents(engine, first, second, tasks, episodes, training_seed, shuffle_facts=shuffle_facts)
    )


async def compare_agents(
    engine: Engine,
    first: str | Checkpoint,
    second: str | Checkpoint,
    tasks: Sequence[Task],
    episodes: int,
    training_seed: int | None,
    *,
    shuffle_facts: bool = False,
) -> Comparison:
    """Do the work of `compare`, and return the typed result."""
    # Both names are looked up now, so that a mistake in the second is found before the first agent is paid for.
    first, second = resolve_player(engine, first), resolve_player(engine, second)
    first_episodes = await run_episodes(engine, first, tasks, episodes, training_seed)
    second_episodes = await run_episodes(engine, second, tasks, episodes, training_seed, shuffle_facts=shuffle_facts)
    samples = [
        _paired_differences(of_first, of_second, engine.reward)
        for of_first, of_second in zip(first_episodes.by_task, second_episodes.by_task, strict=True)
    ]
    by_task = [
        TaskDifference(**vars(estimate_means([sample])), task=task.name)
        for task, sample in zip(tasks, samples, strict=True)
    ]
    difference = Difference(**vars(estimate_means(samples)), tasks=by_task)
    first_scores, second_scores = summarise(engine, first_episodes), summarise(engine, second_episodes)
    fixed = [side.player for side in (first_episodes, second_episodes) if isinstance(side.player, FixedJob)]
    return Comparison(
        first_scores,
        second_scores,
        difference,
        fixed_job=list(map(str, fixed[0].order)) if fixed else None,
        search=_search_worth(first_episodes, second_scores) or _search_worth(second_episodes, first_scores),
    )


def _search_worth(side: AgentEpisodes, other: Evaluation) -> SearchWorth | None:
    if not isinstance(side.player, RandomSearch) or other.reward.mean is None:
        return None
    rewards = side.player.rewards_by_jobs()
    return SearchWorth(other.agent, rewards, jobs_worth(other.reward.mean, rewards))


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
