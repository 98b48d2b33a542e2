"""The baseline `best-of:N`, and how many of its jobs an agent's single job is worth."""

import itertools
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence

from trainwright import ConfigError, Engine, Episode, Hyperparameters, Task, together
from trainwright_evidence.agents import episode_seed
from trainwright_evidence.grid import Grid

PREFIX = "best-of:"


class RandomSearch:
    """Trains N different random points of the grid, and submits the model with the best score on the dev split."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self._jobs = jobs_in(name)
        self._grid = Grid(engine)
        self._ranked_rewards: dict[str, list[list[float]]] = defaultdict(list)
        """For each task and each of its searches, the rewards of the jobs, from the best dev score to the worst."""

    async def run_episode(self, task: Task, index: int, training_seed: int | None = None) -> Episode:
        seed = episode_seed(self._grid.engine, task, index)
        points = self._grid.distinct_points(task)
        drawn = random.Random(seed).sample(points, min(self._jobs, len(points)))
        trials = await together(
            self._try(task, point, seed if training_seed is None else training_seed) for point in drawn
        )
        ranked = [episode for _, episode in sorted(trials, key=lambda trial: -trial[0])]
        self._ranked_rewards[task.name].append([episode.reward or 0.0 for episode in ranked])
        return ranked[0]

    def rewards_by_jobs(self) -> list[float]:
        """Return the mean reward that the searches so far would have had with 1 job, with 2, and so on up to N."""
        return [
            statistics.fmean(
                statistics.fmean(expected_winner(rewards, jobs) for rewards in searches)
                for searches in self._ranked_rewards.values()
            )
            for jobs in range(1, self._jobs + 1)
        ]

    async def _try(self, task: Task, point: Hyperparameters, seed: int) -> tuple[float, Episode]:
        """Return a job's dev score and its episode. A job that failed ranks below all the others."""
        episode = await self._grid.run(task, point, seed)
        if episode.status != "completed":
            return -1.0, episode
        return (await self._grid.engine.score_episode(episode, "dev")).result.mean or 0.0, episode


def jobs_in(name: str) -> int:
    """Return the N of `best-of:N`. Raises ConfigError unless it is a whole number above zero."""
    count = name.removeprefix(PREFIX)
    if not count.isdecimal() or int(count) < 1:
        raise ConfigError(f"{name}: give the number of jobs for each task, as in {PREFIX}4")
    return int(count)


def expected_winner(ranked_rewards: Sequence[float], jobs: int) -> float:
    """Return the reward of the highest-ranked job, as a mean over all ways of drawing `jobs` of these."""
    count, jobs = len(ranked_rewards), min(jobs, len(ranked_rewards))
    wins = [math.comb(count - 1 - rank, jobs - 1) for rank in range(count)]
    return statistics.fmean(ranked_rewards, wins)


def jobs_worth(reward: float, rewards_by_jobs: Sequence[float]) -> int:
    """Return the largest number of jobs with which a search does no better than this reward, or 0 if one job does."""
    return sum(1 for _ in itertools.takewhile(lambda searched: searched <= reward, rewards_by_jobs))
