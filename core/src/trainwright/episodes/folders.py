"""Workspaces in ordinary folders, which a person or a coding agent edits with their own tools."""

from pathlib import Path

from trainwright.disk import write_atomically
from trainwright.episodes.origin import warn_if_task_differs, write_origin
from trainwright.episodes.services import Services
from trainwright.episodes.workspace import Workspace, read_folder
from trainwright.errors import TrainwrightError
from trainwright.jobs.problem import Verdict
from trainwright.tasks.loading import family_of
from trainwright.tasks.task import Task


def create_folder(services: Services, task: Task, spec: str | None, folder: Path, *, starter: bool) -> None:
    """Write a task's first files and its data into a folder, unless that would overwrite a file.

    `spec` is the `task` setting that gives this task, if that is known.
    """
    files = services.first_files(task, starter=starter, by_hand=True)
    data = family_of(task, services.registry).data()
    if folder.is_file():
        raise TrainwrightError(f"{folder} is a file")
    if existing := [name for name in (*files, *data) if (folder / name).exists()]:
        raise TrainwrightError(f"{folder} already has {', '.join(existing)}")
    Workspace(files, mirror=folder)
    for name, text in data.items():
        write_atomically(folder / name, text)
    write_origin(folder, task, spec, services.settings.base_model if spec else None)


async def validate_folder(services: Services, task: Task, folder: Path) -> tuple[dict[str, str], Verdict]:
    """Return the files of a folder that could be read, and the result of validating them."""
    files, problems = read_folder(folder, family_of(task, services.registry).data())
    warn_if_task_differs(folder, task)
    verdict = await services.validator.validate(task, files)
    unreadable = {problem.file for problem in problems}
    problems += [problem for problem in verdict.problems if problem.file not in unreadable]
    return files, Verdict(problems=tuple(problems)) if problems else verdict
