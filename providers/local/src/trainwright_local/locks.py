"""File locks that can be handed to a runner process.

A lock belongs to an open file. The kernel releases it when the last process closes that file or dies, even by SIGKILL.
`filelock.FileLock` would not do, because releasing it in the controller would also release the runner's lock.
"""

from pathlib import Path
from typing import IO

from filelock import FileLock, lock_descriptor, unlock_descriptor

_PROBE_POLL_SECONDS = 0.001


def try_lock(path: Path) -> IO[bytes] | None:
    """Open and lock a file, and return it. Return None if it is already locked."""
    file = path.open("ab")
    if lock_descriptor(file.fileno(), blocking=False):
        return file
    file.close()
    return None


def is_locked(path: Path, probe_lock: Path) -> bool:
    """Return whether some process holds the lock on `path`.

    The only way to find out is to take the lock for a moment. Callers take turns through `probe_lock`, so that one
    caller does not mistake another for a running job.
    """
    try:
        file = path.open("r+b")
    except FileNotFoundError:
        return False
    with file, FileLock(probe_lock, poll_interval=_PROBE_POLL_SECONDS):
        if not lock_descriptor(file.fileno(), blocking=False):
            return True
        unlock_descriptor(file.fileno())
        return False
