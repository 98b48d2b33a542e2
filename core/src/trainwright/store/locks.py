"""Finds out which process keeps others from writing to a database. Only Linux tells."""

import contextlib
from pathlib import Path

_WRITE_LOCK_BYTE = "120"
"""The byte of the `-shm` file that SQLite locks during a write."""


def suspended_writer(database: Path) -> int | None:
    """Return the id of the process that is writing to the database, if that process is suspended."""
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
