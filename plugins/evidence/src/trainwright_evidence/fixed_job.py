"""Finds the best fixed job: the point of the grid that earns the most over all the training tasks."""

from collections.abc import Mapping, Sequence
from typing import Self

from trainwright import ConfigError, Engine, Episode, Hyperparameters, Task
from trainwright_evidence.agents import episode_seed
from trainwright_evidence.grid import Grid
from trainwright_evidence.progress import with_progress
from trainwright_evidence.tasks import load_tasks, training_specs

Rewards = Mapping[Hyperparameters, float]
"""The reward of each point that fits one task."""


class FixedJob:
    """The baseline `best-fixed`, which submits the same job whatever the task is."""

    name = "best-fixed"

    def __init__(self, engine: Engine, order: Sequence[Hyperparameters]) -> None:
        self.order = order
        """The job, followed by its fallbacks."""
        self._grid = Grid(engine)

    @classmethod
    async def choose(cls, engine: Engine) -> Self:
        """Choose the job on the outer loop's training tasks."""
        tasks = load_tasks(engine, training_specs(engine.settings))
        return cls(engine, choose_fixed_job(await score_grid(engine, tasks)))

    async def run_episode(self, task: Task, index: int, training_seed: int | None = None) -> Episode:
        seed = episode_seed(self._grid.engine, task, index) if training_seed is None else training_seed
        return await self._grid.run(task, fixed_job_for(task, self.order), seed)


async def score_grid(engine: Engine, tasks: Sequence[Task]) -> list[Rewards]:
    """Run the whole grid on each task, as the outer loop would: on the hidden split, and with its training seed."""
    settings = engine.settings
    seed = settings.seed if settings.outer.training_seed is None else settings.outer.training_seed
    async with engine.variant(eval=settings.eval.model_copy(update={"split": "hidden"})) as hidden:
        grid = Grid(hidden)
        work = [(task, point) for task in tasks for point in grid.distinct_points(task)]
        await with_progress(engine, "jobs of the grid", [grid.run(task, point, seed) for task, point in work])
        return [
            {point: (await grid.run(task, point, seed)).reward or 0.0 for point in grid.points if point.fits(task)}
            for task in tasks
        ]


def choose_fixed_job(rewards: Sequence[Rewards]) -> list[Hyperparameters]:
    """Return the job with the highest total reward, followed by its fallbacks for the tasks that do not allow it."""
    return _best_order(rewards, frozenset(range(len(rewards))), {})[1]


def fixed_job_for(task: Task, order: Sequence[Hyperparameters]) -> Hyperparameters:
    """Return the fixed job, or the first of its fallbacks that the task allows. Raises ConfigError if there is none."""
    for point in order:
        if point.fits(task):
            return point
    raise ConfigError(f"{task.name} allows neither the best fixed job nor its fallbacks: add a training task like it")


_Order = tuple[float, list[Hyperparameters]]


def _best_order(rewards: Sequence[Rewards], tasks: frozenset[int], known: dict[frozenset[int], _Order]) -> _Order:
    """Return the best total reward on these tasks, and the jobs that earn it. `known` holds earlier answers."""
    if not tasks:
        return 0.0, []
    if tasks not in known:
        candidates = []
        for point in dict.fromkeys(point for task in sorted(tasks) for point in rewards[task]):
            covered = {task for task in tasks if point in rewards[task]}
            total, fallbacks = _best_order(rewards, tasks - covered, known)
            candidates.append((total + sum(rewards[task][point] for task in covered), [point, *fallbacks]))
        known[tasks] = max(candidates, key=lambda candidate: candidate[0])
    return known[tasks]
