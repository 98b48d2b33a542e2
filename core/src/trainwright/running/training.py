"""Begins or resumes a run. Whatever would stop it is refused here, before anything is spent."""

import contextlib
import fcntl
import shlex
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path

from trainwright.errors import ConfigError, OverBudget, TrainwrightError
from trainwright.jobs.bundle import Progress
from trainwright.outer.checkpoints import find_checkpoint, find_run
from trainwright.outer.continuity import check_resume, check_warm_start, way_on
from trainwright.outer.run import Run
from trainwright.outer.tracking import check_tracking, tracking
from trainwright.outer.trainer import OuterTrainer
from trainwright.plugins.choosing import chosen_reward
from trainwright.plugins.task_loading import outer_tasks
from trainwright.portable.digest import digest
from trainwright.running.scoring import Scorer
from trainwright.settings.schema import OuterSelection, Settings
from trainwright.store.records import new_id
from trainwright.tasks.task import Task

_SMOKE_JOB_STEPS = 2


def smallest(settings: Settings, trainer: OuterTrainer) -> OuterSelection:
    """One step on the first task, with the shortest jobs."""
    first = (settings.outer.tasks or (settings.task,))[:1]
    shared = {"steps": 1, "tasks": first, "held_out": (), "max_job_steps": _SMOKE_JOB_STEPS}
    return settings.outer.model_copy(update={**shared, **trainer.smoke})


@contextlib.asynccontextmanager
async def open_run(
    settings: Settings,
    trainer: OuterTrainer,
    scorer: Scorer,
    resume: str | None,
    on_progress: Callable[[Progress], None],
) -> AsyncIterator[Run]:
    home, runs, registry = scorer.home, scorer.home.runs, scorer.registry
    tasks, held_out = outer_tasks(settings, registry)
    if settings.eval.split != "hidden":
        raise ConfigError("the test split is for reported results, so no agent may be trained on it")
    chosen_reward(settings, registry)
    name = find_run(runs, resume) if resume else new_id("run")
    start = None
    if origin := settings.outer.start_from:
        # What the name means was settled when the run began, and the earlier run may have gone on since.
        start = find_checkpoint(runs, (runs.start(name) if resume else None) or origin)
        check_warm_start(start.run, runs.settings(start.run), settings, trainer)
    if resume:
        check_resume(name, runs.settings(name), settings, trainer)
    trainer.check()
    check_tracking(settings.outer.wandb_project)
    scorer.provider.capacity()  # It refuses if it lacks a key.
    if trainer.needs_frozen_baselines:
        await _require_baselines(settings, scorer, (*tasks, *held_out))
    with _exclusively(runs.folder / name):
        frozen = [
            (task.model_dump(exclude_defaults=True), [b.key for b in await scorer.baselines(task, on_progress)])
            for task in (*tasks, *held_out)
        ]
        if resume and digest(frozen) != runs.ground(name):
            raise ConfigError(f"the tasks or baselines of {name} have changed. {way_on(name, trainer)}")
        stored = settings.model_dump(mode="json", exclude={"home", "agent"}, exclude_none=True)
        runs.save(name, stored, digest(frozen), start.name if start else None)
        reserved = frozenset(entry.name for entry in registry.entries("task_family") if entry.plugin.held_out)
        earlier = len(runs.arc(name)) - runs.count_steps(name)
        with tracking(settings.outer.wandb_project, runs.folder / name, stored, earlier) as on_step:
            try:
                yield Run(name, tasks, held_out, settings.outer.steps, start, home, settings, reserved, on_step)
            except OverBudget as error:
                done = f"{name} stopped with {runs.count_steps(name)} of {settings.outer.steps} steps saved"
                raise OverBudget(f"{error}. {done}. Raise the cap, then: train --resume {name}") from None


async def _require_baselines(settings: Settings, scorer: Scorer, tasks: Sequence[Task]) -> None:
    outer = settings.outer
    specs = (*(outer.tasks or [settings.task]), *outer.held_out)
    if missing := [spec for spec, task in zip(specs, tasks, strict=True) if not await scorer.has_baselines(task)]:
        which = f"--task {shlex.quote(missing[0])}" if len(missing) == 1 else f"--outer {outer.type}"
        raise TrainwrightError(
            f"{', '.join(missing)} {'has' if len(missing) == 1 else 'have'} no frozen baselines. "
            f"Run this first, with the same settings: trainwright baselines {which}"
        )


@contextlib.contextmanager
def _exclusively(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrainwrightError(f"{folder.name} is being trained by another process") from None
        yield
