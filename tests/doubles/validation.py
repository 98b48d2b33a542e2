"""Validates a workspace from synchronous test code."""

from trainwright import Registry
from trainwright.jobs.environments import environment_type_of
from trainwright.jobs.validation.validator import validate_files
from trainwright.rollout.concurrency import run_blocking


def validate(files, family, task, trainer):
    return run_blocking(validate_files(files, family, task, trainer, environment_type_of(task, Registry())))
