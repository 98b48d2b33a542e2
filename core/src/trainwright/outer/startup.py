"""Starts or resumes a run. Whatever would stop the run is refused here, before anything is spent."""

import contextlib
import functools
import shlex
from collections.abc import AsyncIterator, Sequence

from trainwright import defaults
from trainwright.config.schema import OuterSelection, Settings
from trainwright.episodes.services import Services
from trainwright.errors import ConfigError, OverBudget, TrainwrightError
from trainwright.outer.checkpoints import Checkpoint, find_checkpoint
from trainwright.outer.continuity import check_resume, check_warm_start, new_run_advice
from trainwright.outer.readiness import require_ready
from trainwright.outer.run import Run
from trainwright.outer.traits import OuterTrainerTraits
from trainwright.registry import Registry
from trainwright.rollout.digest import digest
from trainwright.store.episodes import new_id
from trainwright.tasks.loading import load_outer_tasks
from trainwright.tasks.task import Task

_SMOKE_JOB_STEPS = 2


def smoke_settings(settings: Settings, trainer: OuterTrainerTraits) -> OuterSelection:
    """Return the `[outer]` table of the smallest real run: one step on the first task, with the shortest jobs."""
    first_task = settings.outer.tasks[0] if settings.outer.tasks else settings.task
    smallest = {"steps": 1, "tasks": (first_task,), "held_out": (), "max_job_steps": _SMOKE_JOB_STEPS}
    return settings.outer.model_copy(update={**smallest, **trainer.smoke})


@contextlib.asynccontextmanager
async def open_run(services: Services, trainer: OuterTrainerTraits, resume: str | None) -> AsyncIterator[Run]:
    """Yield a new run, or the run that `resume` names. No other process can open the run until the block ends."""
    settings, registry = services.settings, services.registry
    services.require_sandbox()
    provider, runs = services.jobs.provider, services.home.runs
    tasks, held_out = load_outer_tasks(settings, registry)
    if settings.eval.split != "hidden":
        raise ConfigError("the test split is for reported results, so no agent may be trained on it")
    _ = services.reward  # This raises for a mistake in the reward's settings.
    id = runs.find(resume) if resume else new_id("run")
    start = _warm_start(services, trainer, resumed_id=id if resume else None)
    if resume:
        check_resume(id, runs.settings(id), settings, trainer)
    trainer.check()
    _check_plugins(settings, registry)
    provider.capacity()  # This raises if the provider lacks its API key.
    await require_ready(services, trainer, (*tasks, *held_out))
    if trainer.needs_frozen_baselines:
        await _require_frozen_baselines(services, (*tasks, *held_out))

    with runs.lock(id):
        tasks_hash = await _freeze_tasks(services, (*tasks, *held_out))
        if resume and tasks_hash != runs.tasks_hash(id):
            # A run that began before its levels had methods of their own continues with the methods that it had.
            tasks, held_out = _with_family_methods(tasks, registry), _with_family_methods(held_out, registry)
            tasks_hash = await _freeze_tasks(services, (*tasks, *held_out))
        if resume and tasks_hash != runs.tasks_hash(id):
            raise ConfigError(f"the tasks or baselines of {id} have changed. {new_run_advice(id, trainer)}")
        stored = settings.model_dump(mode="json", exclude={"home", "agent"}, exclude_none=True)
        runs.save(id, stored, tasks_hash, start.name if start else None)
        run = Run(id, tasks, held_out, settings.outer.steps, start, services.home, settings, registry)
        registry.notify("on_run_start", run=run)
        try:
            yield run
        except OverBudget as error:
            saved = f"{id} stopped with {runs.count_steps(id)} of {settings.outer.steps} steps saved"
            raise OverBudget(f"{error}. {saved}. Raise the cap, then: train --resume {id}") from None
        finally:
            registry.notify("on_run_end", run=run)


def _with_family_methods(tasks: Sequence[Task], registry: Registry) -> tuple[Task, ...]:
    """Return the tasks, with the family's default methods in place of any that come from a level."""

    def restore(task: Task) -> Task:
        family = registry.get("task_family", task.family)
        comes_from_level = task.methods == family.levels[task.level].methods
        return task.model_copy(update={"methods": family.methods}) if comes_from_level else task

    return tuple(map(restore, tasks))


def _warm_start(services: Services, trainer: OuterTrainerTraits, resumed_id: str | None) -> Checkpoint | None:
    runs, name = services.home.runs, services.settings.outer.start_from
    if name is None:
        return None
    if resumed_id:  # A name such as "latest" was resolved when the run began, and may mean another checkpoint by now.
        name = runs.start(resumed_id) or name
    start = find_checkpoint(runs, name)
    check_warm_start(start.run, runs.settings(start.run), services.settings, trainer)
    return start


def _check_plugins(settings: Settings, registry: Registry) -> None:
    for key, (distribution, folder) in defaults.OUTER_SETTINGS_OF_PLUGINS.items():
        if getattr(settings.outer, key) and distribution not in registry.distributions:
            advice = f"In a Trainwright clone: pip install ./{folder}"
            raise ConfigError(f"outer.{key} is set, but {distribution} is not installed. {advice}")
    registry.call_hook("check_run", settings=settings)


async def _freeze_tasks(services: Services, tasks: Sequence[Task]) -> str:
    """Freeze the tasks' baselines, and return a hash of the tasks and those baselines."""
    frozen = []
    for task in tasks:
        baselines = await services.baselines.get(task, functools.partial(services.on_progress, ""))
        frozen.append((task.model_dump(exclude_defaults=True), [baseline.key for baseline in baselines]))
    return digest(frozen)


async def _require_frozen_baselines(services: Services, tasks: Sequence[Task]) -> None:
    outer = services.settings.outer
    specs = (*(outer.tasks or [services.settings.task]), *outer.held_out)
    missing = [spec for spec, task in zip(specs, tasks, strict=True) if not await services.baselines.are_frozen(task)]
    if not missing:
        return
    if len(missing) == 1:
        subject, flags = f"{missing[0]} has", f"--task {shlex.quote(missing[0])}"
    else:
        subject, flags = f"{', '.join(missing)} have", f"--outer {outer.type}"
    advice = f"Run this first, with the same settings: trainwright baselines {flags}"
    raise TrainwrightError(f"{subject} no frozen baselines. {advice}")
