"""Loads the tasks that agents are scored on."""

import glob
import os
from collections.abc import Sequence

from trainwright import ConfigError, Engine, Settings, Task


def training_specs(settings: Settings) -> Sequence[str]:
    """Return the names or files of the outer loop's training tasks."""
    return settings.outer.tasks or (settings.task,)


def load_tasks(engine: Engine, specs: Sequence[str]) -> list[Task]:
    """Load the named tasks, or by default the outer loop's training tasks and held-out tasks."""
    settings = engine.settings
    # The local outer trainer has its own default limit, which must not apply to an agent that it never trained.
    limit_was_given = settings.source(("outer", "max_job_steps")) != "default"
    max_job_steps = settings.outer.max_job_steps if limit_was_given else 0
    specs = specs or (*training_specs(settings), *settings.outer.held_out)
    return [engine.task(spec).shortened(max_job_steps) for pattern in specs for spec in _expand(pattern)]


def _expand(pattern: str) -> list[str]:
    """Return the files that a name with `*` matches, as in a config file. Any other name stays as it is."""
    if "*" not in pattern:
        return [pattern]
    if matches := sorted(glob.glob(os.path.expanduser(pattern))):
        return matches
    raise ConfigError(f"no task file matches {pattern}")
