"""Measures how much an agent could gain by choosing a job for each task, over using one job for all tasks."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trainwright import ConfigError, Engine, Task
from trainwright_evidence.agents import episode_seed
from trainwright_evidence.fixed_job import choose_fixed_job, fixed_job_for, score_grid
from trainwright_evidence.grid import Grid
from trainwright_evidence.progress import with_progress


@dataclass(frozen=True)
class Rewards:
    """The rewards of the best job for each task, and of the best fixed job."""

    best: float
    fixed: float


@dataclass(frozen=True)
class TaskHeadroom:
    """One task's best job."""

    task: str
    best_job: str
    when_chosen: Rewards
    retested: Rewards


@dataclass(frozen=True)
class Headroom:
    """The fields of `headroom --json`."""

    fixed_job: list[str]
    """The best fixed job, followed by its fallbacks."""
    gap_when_chosen: float
    """The mean gap in the episodes from which the jobs were chosen. The best of many is lucky, so this is too high."""
    gap: float
    """The mean gap when both jobs are trained again with a new seed, and are scored on the engine's split."""
    split: str
    simulated: bool
    tasks: list[TaskHeadroom]


async def headroom(engine: Engine, tasks: Sequence[Task]) -> dict[str, Any]:
    """Run the `[grid]` on every task, and compare the best job for each task with the best single job for all.

    Raises ConfigError if there are fewer than two tasks, OverBudget if a cap stops a job, and InfrastructureFault if a
    job gets no reward.
    """
    return asdict(await measure_headroom(engine, tasks))


async def measure_headroom(engine: Engine, tasks: Sequence[Task]) -> Headroom:
    """Do the work of `headroom`, and return the typed result."""
    if len(tasks) < 2:
        raise ConfigError("with one task, the best fixed job is the best job: give at least two tasks")
    rewards = await score_grid(engine, tasks)
    order = choose_fixed_job(rewards)
    grid = Grid(engine)

    async def retest(index: int) -> TaskHeadroom:
        task, reward_of = tasks[index], rewards[index]
        best, fixed = max(reward_of, key=reward_of.__getitem__), fixed_job_for(task, order)
        again = [(await grid.run(task, point, episode_seed(engine, task, 0))).reward or 0.0 for point in (best, fixed)]
        return TaskHeadroom(task.name, str(best), Rewards(reward_of[best], reward_of[fixed]), Rewards(*again))

    rows = await with_progress(engine, "tasks tested again", [retest(index) for index in range(len(tasks))])
    return Headroom(
        fixed_job=list(map(str, order)),
        gap_when_chosen=statistics.fmean(row.when_chosen.best - row.when_chosen.fixed for row in rows),
        gap=statistics.fmean(row.retested.best - row.retested.fixed for row in rows),
        split=engine.settings.eval.split,
        simulated=(await engine.baselines(tasks[0]))[0].simulated,
        tasks=rows,
    )
