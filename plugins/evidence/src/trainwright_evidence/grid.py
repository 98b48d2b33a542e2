"""Runs the points of the `[grid]` table as episodes. No point is run twice for one task and seed in a home."""

import asyncio

from trainwright import (
    ConfigError,
    Engine,
    Episode,
    HyperparameterPolicy,
    Hyperparameters,
    InfrastructureFault,
    Task,
    digest,
    grid_points,
)
from trainwright_evidence.agents import MAX_CONCURRENT_EPISODES, episode_key, raise_if_over_budget


class Grid:
    """The grid's jobs, scored on the engine's split."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.points = grid_points(engine.settings.grid)
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_EPISODES)
        self._locks: dict[str, asyncio.Lock] = {}
        self._job_hashes: dict[str, dict[Hyperparameters, str]] = {}

    def distinct_points(self, task: Task) -> list[Hyperparameters]:
        """Return one point for each different job that the task allows. Raises ConfigError if it allows none."""
        by_job = {job: point for point, job in reversed(self._jobs_of(task).items())}
        if not by_job:
            raise ConfigError(f"{task.name} allows no point of the grid: check its methods and limits against [grid]")
        return [point for point in self.points if point in by_job.values()]

    async def run(self, task: Task, point: Hyperparameters, seed: int) -> Episode:
        """Return the episode of a point that fits the task.

        Raises OverBudget or InfrastructureFault if it gets no reward, since a choice among the rest would be biased.
        """
        key = await episode_key(self.engine, ["grid", self._jobs_of(task)[point]], task, 0, seed)
        async with self._locks.setdefault(key, asyncio.Lock()), self._slots:
            episode = await self.engine.run_episode(task, HyperparameterPolicy("grid", point), seed, key=key)
        raise_if_over_budget([episode])
        if episode.reward is None:
            raise InfrastructureFault(f"{task.name}: the job ({point}) got no reward: {episode.error}")
        return episode

    def _jobs_of(self, task: Task) -> dict[Hyperparameters, str]:
        name = task.model_dump_json()
        if name not in self._job_hashes:
            family = self.engine.family(task)
            fitting = [point for point in self.points if point.fits(task)]
            self._job_hashes[name] = {point: digest(point.job_files(family, task)) for point in fitting}
        return self._job_hashes[name]
