"""Decides whose fault a failed training is. A job is blamed only on positive evidence."""

import re
import shutil
from pathlib import Path

from trainwright.errors import InfrastructureFault, JobFault
from trainwright.jobs.result import Fault
from trainwright.rollout.environment import EnvironmentFault
from trainwright.sandbox.errors import SandboxUnavailable
from trainwright.sandbox.host import was_killed

_LEAST_FREE_DISK = 100_000_000
_STORAGE_FAILURE = re.compile(
    r"No space left|Disk quota|File too large|Read-only file system|Input/output error|Stale file handle"
    r"|Too many open files|failed writing file|unexpected pos \d+",  # The last two are torch.save's words.
    re.IGNORECASE,
)


def fault_in_training(error: Exception, message: str, folder: Path, *, steps_are_done: bool) -> Fault:
    """Classify an exception that ended a training in this folder. `message` describes the exception."""
    if isinstance(error, InfrastructureFault | SandboxUnavailable | OSError):
        return Fault(kind="infrastructure", message=message)
    if isinstance(error, EnvironmentFault):
        # Agent code can put any words into an exception, so its words alone never excuse it.
        if was_killed(error) or (_STORAGE_FAILURE.search(message) and _disk_problem(folder)):
            return crash(message, folder, steps_are_done=False)
        return Fault(kind="job", message=message)
    if isinstance(error, JobFault):
        return Fault(kind="job", message=message)
    if _STORAGE_FAILURE.search(message):  # Native libraries do not raise OSError.
        return Fault(kind="infrastructure", message=message)
    return crash(message, folder, steps_are_done=steps_are_done)


def crash(message: str, folder: Path, *, steps_are_done: bool) -> Fault:
    """Classify a crash that nothing explains. It can be the job's only on a healthy machine, and only in a step."""
    if problem := _disk_problem(folder):
        return Fault(kind="infrastructure", message=f"{message} ({problem})")
    return Fault(kind="infrastructure" if steps_are_done else "unexplained", message=message)


def _disk_problem(folder: Path) -> str | None:
    free = shutil.disk_usage(folder).free
    if free < _LEAST_FREE_DISK:
        return f"the disk has only {free / 1e6:.0f} MB free: make room, for example with `trainwright prune`"
    return None
