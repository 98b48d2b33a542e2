"""Scores an agent, and the difference between two."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from trainwright.engine import Engine
from trainwright.episodes.reward import Reward, configured_reward
from trainwright.errors import ConfigError, InfrastructureFault
from trainwright.outer.checkpoints import Checkpoint
from trainwright.records.episode import Episode
from trainwright.rollout.concurrency import together
from trainwright.tasks.task import Task
from trainwright_evidence.estimates import Values, estimate, pseudo_values, share
from trainwright_evidence.players import is_registered, player, refuse_if_capped

MEASURES = ("reward", "post", "uplift")

Played = list[list[Episode]]
"""For each task, its episodes in the order of their seeds."""


async def evaluate(
    engine: Engine,
    agent: str | Checkpoint,
    tasks: Sequence[Task],
    *,
    episodes: int = 16,
    training_seed: int | None = None,
) -> dict[str, Any]:
    """Play `episodes` of each task. Without a `training_seed`, each trains with one of its own."""
    return _summary(engine, *await _play(engine, agent, tasks, episodes, training_seed), training_seed)


async def compare(
    engine: Engine,
    first: str | Checkpoint,
    second: str | Checkpoint,
    tasks: Sequence[Task],
    *,
    episodes: int = 16,
    training_seed: int | None = None,
) -> dict[str, Any]:
    """The second agent less the first, in pairs of episodes with the same task, seeds and items."""
    # Both are looked up before either is paid for.
    agents = [
        engine.checkpoint(a) if isinstance(a, str) and not is_registered(a, engine.registry) else a
        for a in (first, second)
    ]
    sides = [await _play(engine, agent, tasks, episodes, training_seed) for agent in agents]
    reward = configured_reward(engine.settings, engine.registry)

    def differences(task: int, measure: str) -> list[Values]:
        before, after = ([_values(episode, reward, measure) for episode in played[task]] for _, played in sides)
        return [list(map(operator.sub, b, a)) for a, b in zip(before, after, strict=True) if a and b]

    summaries = [_summary(engine, *side, training_seed) for side in sides]
    return {"first": summaries[0], "second": summaries[1], "difference": _by_task(tasks, differences)}


async def _play(
    engine: Engine, agent: str | Checkpoint, tasks: Sequence[Task], count: int, training_seed: int | None
) -> tuple[str, Played]:
    if count < 2 or not tasks:
        raise ConfigError("an interval needs a task and at least 2 episodes")
    if len({task.name for task in tasks}) < len(tasks):
        raise ConfigError("two of the tasks have the same family and level: score them one at a time")
    async with player(engine, agent) as playing:
        flat = await together(playing.play(task, index, training_seed) for task in tasks for index in range(count))
    refuse_if_capped(flat)
    if all(episode.reward is None for episode in flat):
        raise InfrastructureFault(f"no episode of {playing.name} has a reward: {flat[0].error}")
    return playing.name, [flat[start : start + count] for start in range(0, len(flat), count)]


def _summary(engine: Engine, agent: str, played: Played, training_seed: int | None) -> dict[str, Any]:
    reward, tasks = configured_reward(engine.settings, engine.registry), [episodes[0].task for episodes in played]

    def values(task: int, measure: str) -> list[Values]:
        return [found for episode in played[task] if (found := _values(episode, reward, measure))]

    def counts(episodes: Sequence[Episode]) -> dict[str, Any]:
        scored = [episode for episode in episodes if episode.reward is not None]
        return {
            "validation_rate": share([episode.passed for episode in scored]),
            "completion_rate": share([episode.status == "completed" for episode in scored]),
            "distinct_jobs": len({episode.job_hash for episode in scored if episode.passed}),
            "left_out": len(episodes) - len(scored),
        }

    figures, everything = _by_task(tasks, values), [episode for episodes in played for episode in episodes]
    for row, episodes in zip(figures["tasks"], played, strict=True):
        row |= {
            **counts(episodes),
            "best_pre": episodes[0].best_pre,
            "max_job_steps": episodes[0].task.limits.max_steps,
        }
    return {
        "agent": agent,
        "split": engine.settings.eval.split,
        "training_seed": training_seed,
        "simulated": any(episode.simulated for episode in everything),
        "scripted": everything[0].agent.scripted,
        "hardware_mismatch": any(episode.hardware_mismatch for episode in everything),
        **figures,
        **counts(everything),
        "episode_ids": [episode.id for episode in everything],
    }


def _by_task(tasks: Sequence[Task], values: Callable[[int, str], list[Values]]) -> dict[str, Any]:
    """Each measure over all the tasks, and under "tasks" for each alone."""
    values = functools.cache(values)
    rows = [
        {"task": task.name, **{measure: estimate([values(index, measure)]) for measure in MEASURES}}
        for index, task in enumerate(tasks)
    ]
    overall = {measure: estimate([values(index, measure) for index in range(len(tasks))]) for measure in MEASURES}
    return {**overall, "tasks": rows}


def _values(episode: Episode, reward: Reward, measure: str) -> Values | None:
    return pseudo_values(reward.apply(episode), reward, operator.attrgetter(measure))
