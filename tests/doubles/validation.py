"""Validates a workspace from synchronous test code."""

from trainwright.jobs.environments import PlainPython
from trainwright.jobs.validation.validator import validate_files
from trainwright.rollout.concurrency import run_blocking


def validate(files, family, task, trainer):
    return run_blocking(validate_files(files, family, task, trainer, PlainPython()))
