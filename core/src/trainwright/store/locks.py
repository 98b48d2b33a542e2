"""Finds out about the locks that other processes hold."""

import contextlib
import fcntl
from pathlib import Path

_WRITE_LOCK_BYTE = "120"
"""The byte of the `-shm` file that SQLite locks during a write."""


def is_locked(path: Path) -> bool:
    """Return whether a process holds the `filelock.FileLock` at `path`. The file is neither created nor changed.

    This takes a shared lock for a moment, so that two callers do not mistake each other for the holder.
    """
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def suspended_writer(database: Path) -> int | None:
    """Return the id of the process that is writing to the database, if that process is suspended. Only Linux tells."""
    with contextlib.suppress(OSError):
        inode = Path(f"{database}-shm").stat().st_ino
        for line in Path("/proc/locks").read_text().splitlines():
            match line.split():
                case [_, "POSIX", _, "WRITE", pid, file, first_byte, _]:
                    if file.endswith(f":{inode}") and first_byte == _WRITE_LOCK_BYTE and is_suspended(int(pid)):
                        return int(pid)
    return None


def is_suspended(pid: int) -> bool:
    """Return whether a process has been stopped, as Ctrl-Z does."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False
