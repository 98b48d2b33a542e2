"""Exports an episode's job in a form that runs without Trainwright."""

from pathlib import Path

from trainwright import defaults
from trainwright.disk import new_folder
from trainwright.episodes.services import Services
from trainwright.errors import TrainwrightError
from trainwright.jobs.job import JOB_FILE
from trainwright.jobs.trainer import with_options_of
from trainwright.jobs.validation.job_file import JobFile
from trainwright.records.episode import Episode


def export_job(services: Services, episode: Episode, folder: Path) -> None:
    """Write the job into a new folder. It is checked again, because another trainer may have trained it."""
    trainer = services.registry.get("inner_trainer", defaults.EXPORTING_TRAINER)()
    recipe = services.home.episodes.recipe(episode)
    if problems := JobFile(recipe.job.files[JOB_FILE], episode.task, trainer).problems:
        raise TrainwrightError("\n".join([f"{trainer.name} cannot run this job:", *map(str, problems)]))
    with new_folder(folder) as draft:
        trainer.export(with_options_of(trainer, recipe), draft)
