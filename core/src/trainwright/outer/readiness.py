"""Finds out, without spending anything, whether the models, the trainers and the provider can do a run's jobs."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from trainwright.check import Check
from trainwright.episodes.services import Services
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.job import JOB_FILE, Job
from trainwright.jobs.recipe import recipe_for
from trainwright.jobs.trainer import JobSize
from trainwright.jobs.validation.job_file import JobFile
from trainwright.outer.traits import OuterTrainerTraits
from trainwright.plugin import config_table
from trainwright.tasks.family import evaluation_rules
from trainwright.tasks.loading import family_of
from trainwright.tasks.task import Model, Task


@dataclass(frozen=True)
class Readiness:
    """What `check_jobs` found."""

    checks: Sequence[Check]
    weights_gb: float
    """The size of the weights of an ordinary job, on the largest model, or 0 if the trainer does not say."""


async def require_ready(services: Services, trainer: OuterTrainerTraits, tasks: Sequence[Task]) -> None:
    """Run the checks that are quick, and raise one ConfigError that lists all their problems."""
    checks = [
        *await checks_or_error("outer model", trainer.diagnose(quick=True)),
        *(await check_jobs(services, tasks, quick=True)).checks,
    ]
    if problems := [f"{check.name}: {check.detail}" for check in checks if not check.ok]:
        raise ConfigError("\n".join(problems))


async def check_jobs(services: Services, tasks: Sequence[Task], *, quick: bool) -> Readiness:
    """Check every model of these tasks, and then the provider.

    The provider is asked about the largest jobs that the tasks allow, or with `quick` about their starter jobs.
    """
    checks: dict[str, Check] = {}
    bundles, weights_gb = [], 0.0
    for task in tasks:
        for model in task.models:
            name = f"model {model.name}"
            if name in checks and not checks[name].ok:
                continue
            try:
                bundle, size = await _sample_job(services, task, model, largest=not quick)
            except TrainwrightError as error:
                checks[name] = Check(name, False, str(error))
                bundle, size = _bundle(services, task, model, None), JobSize()  # The provider is still checked.
            else:
                found = f"the trainer {services.trainer.name} and the evaluator {services.evaluator.name} support it"
                checks[name] = Check(
                    name, True, "not checked, since jobs are simulated" if bundle.job is None else found
                )
            bundles.append(bundle.model_copy(update={"gpu_memory_gb": size.gpu_memory_gb}))
            weights_gb = max(weights_gb, size.weights_gb)
    provider = services.jobs.provider
    machines = await checks_or_error(f"provider {provider.name}", provider.diagnose(bundles, quick=quick))
    return Readiness([*checks.values(), *machines], weights_gb)


async def checks_or_error(name: str, checking: Awaitable[Sequence[Check]]) -> Sequence[Check]:
    """Return a plugin's checks, or one failed check with this name if the plugin raised an error."""
    try:
        return await checking
    except TrainwrightError as error:
        return [Check(name, False, str(error))]


async def _sample_job(services: Services, task: Task, model: Model, *, largest: bool) -> tuple[Bundle, JobSize]:
    if services.jobs.provider.simulated:
        return _bundle(services, task, model, None), JobSize()
    family, trainer = family_of(task, services.registry), services.trainer
    only_this_model = task.model_copy(update={"models": (model,)})
    files = family.starter(only_this_model)
    job = Job.freeze(files, JobFile(files.get(JOB_FILE, ""), only_this_model, trainer).settings)
    model = await services.baselines.pinned(model)
    rules = await evaluation_rules(family, task, model)
    recipe = recipe_for(task, job, model, 0, rules)
    await asyncio.to_thread(trainer.check_recipe, recipe)
    ordinary = await asyncio.to_thread(trainer.job_size, recipe)
    memory_gb = (await asyncio.to_thread(trainer.job_size, recipe, largest=largest)).gpu_memory_gb
    return _bundle(services, task, model, job), JobSize(memory_gb, ordinary.weights_gb)


def _bundle(services: Services, task: Task, model: Model, job: Job | None) -> Bundle:
    return Bundle(
        task=task,
        model=model,
        items=(),
        job=job,
        trainer=config_table(services.trainer),
        evaluator=config_table(services.evaluator),
        gpus=services.trainer.gpus,
        unsafe_no_sandbox=services.unsafe_no_sandbox,
        plugins=tuple(services.registry.extra_modules),
    )
