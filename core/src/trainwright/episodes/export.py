"""Exports an episode's job in a form that runs without Trainwright."""

from pathlib import Path

from trainwright import defaults
from trainwright.disk import new_folder
from trainwright.episodes.services import Services
from trainwright.errors import TrainwrightError
from trainwright.jobs.environments import environment_type_of
from trainwright.jobs.job import JOB_FILE, Job
from trainwright.jobs.settings import StoredStage
from trainwright.jobs.trainer import with_options_of
from trainwright.jobs.validation.job_file import JobFile
from trainwright.records.episode import Episode

_EARLY_STOPPING_KEYS = {"max_seconds", "stop_on_collapse"}
"""The keys with which a trainer may end a stage early. An exported job runs all of its steps."""


def export_job(services: Services, episode: Episode, folder: Path) -> None:
    """Write the job into a new folder. It is checked again, because another trainer may have trained it."""
    trainer = services.registry.get("inner_trainer", defaults.EXPORTING_TRAINER)()
    recipe = services.home.episodes.recipe(episode)
    if problems := JobFile(_without_early_stopping(recipe.job).files[JOB_FILE], episode.task, trainer).problems:
        raise TrainwrightError("\n".join([f"{trainer.name} cannot run this job:", *map(str, problems)]))
    environment_type = environment_type_of(episode.task, services.registry)
    recipe = recipe.model_copy(update={"guest": environment_type.guest()})
    with new_folder(folder) as draft:
        trainer.export(with_options_of(trainer, recipe), draft)
        environment_type.export(recipe.job.files, draft)


def _without_early_stopping(job: Job) -> Job:
    if not job.settings.stage:
        return job
    stages = [StoredStage(**stage.model_dump(exclude=_EARLY_STOPPING_KEYS)) for stage in job.settings.stages]
    return Job.freeze(job.files, job.settings.with_stages(stages))
