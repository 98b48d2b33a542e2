"""Lets a workspace folder remember the task that it was written for, in a hidden file that is no part of the job."""

import os
from pathlib import Path

from pydantic import ValidationError

from trainwright.disk import write_atomically
from trainwright.errors import ConfigError
from trainwright.log import get_logger
from trainwright.rollout.digest import digest
from trainwright.stored import Stored
from trainwright.tasks.task import Task

ORIGIN_FILE = ".trainwright-task.json"

log = get_logger("workspace")


class Origin(Stored):
    """The task of a workspace."""

    name: str
    digest: str
    """A hash of the whole task, with its limits, models and options."""
    task: str | None = None
    """The `task` setting that gave this task, if one did. A file's path is relative to the workspace."""
    is_file: bool = False
    base_model: str | None = None

    def settings(self, folder: Path) -> dict[str, str]:
        """Return the settings that select the task again."""
        task = os.path.normpath(folder.resolve() / self.task) if self.task and self.is_file else self.task
        return {name: value for name, value in (("task", task), ("base_model", self.base_model)) if value}


def write_origin(folder: Path, task: Task, spec: str | None, base_model: str | None) -> None:
    """Record a workspace's task, which the settings `task = spec` and `base_model` gave."""
    path = Path(spec or "").expanduser()
    if path.is_file():
        spec = os.path.relpath(path.resolve(), folder.resolve())
    model = task.models[0].name if base_model else None  # For a folder, this is an absolute path.
    origin = Origin(name=task.name, digest=_digest(task), task=spec, is_file=path.is_file(), base_model=model)
    write_atomically(folder / ORIGIN_FILE, origin.model_dump_json(indent=1))


def read_origin(folder: Path) -> Origin | None:
    """Return a workspace's task, or None if it has not recorded one. Raises ConfigError if the record is damaged."""
    path = folder / ORIGIN_FILE
    try:
        return Origin.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError:
        raise ConfigError(f"{path} is damaged: delete it, and name the workspace's task with --task") from None


def warn_if_task_differs(folder: Path, task: Task) -> None:
    origin = read_origin(folder)
    if origin and origin.name != task.name:
        log.warning(f"{folder} was written for {origin.name}", cause=f"it is now used for {task.name}")
    elif origin and origin.digest != _digest(task):
        cause = f"the limits, models or options of {task.name} have changed, and the current ones are used"
        log.warning(f"{folder} was written for another version of its task", cause=cause)


def _digest(task: Task) -> str:
    return digest(task.model_dump(mode="json", exclude_defaults=True))[:16]
