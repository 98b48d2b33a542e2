"""A script that hides some paths from a program, and leaves it the network and all its other files.

    isolation.py choose PATHS                  prints the first mechanism that works here, or "none"
    isolation.py MECHANISM PATHS PROGRAM...    runs the program under that mechanism

PATHS is a JSON list. The script runs without site-packages, so it imports only the standard library.
"""

import contextlib
import ctypes
import json
import os
import signal
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

NAMESPACES, LANDLOCK, NONE = "namespaces", "landlock", "none"

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_READ_ONLY, _NO_SUID_DEVICES_OR_PROGRAMS, _BIND = 1, 2 | 4 | 8, 4096
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_CAPABILITIES_VERSION_3 = 0x20080522
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_LIST_FOLDER = 1 << 3
_RIGHTS_OF_A_FILE = 0b111 | 1 << 14
"""To execute, write, read and truncate. Landlock refuses a rule that gives a file the rights of a folder."""
_SCOPE_SIGNALS, _FIRST_VERSION_WITH_SCOPES = 2, 6


def hide_with_namespaces(paths: Sequence[Path]) -> None:
    """Cover the paths in a new mount namespace, and hide all other processes in a new PID namespace."""
    user, group = os.getuid(), os.getgid()
    _call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_PIDS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _continue_in_child()  # The child is the namespace's init. When it ends, the kernel kills all the others.
    _call("mount", b"proc", b"/proc", b"proc", _NO_SUID_DEVICES_OR_PROGRAMS, None)
    for path in paths:
        if path.is_dir():
            _call("mount", b"tmpfs", bytes(path), b"tmpfs", _READ_ONLY, b"mode=000")
        elif path.exists():
            _call("mount", os.devnull.encode(), bytes(path), None, _BIND, None)
    _drop_privileges()
    _continue_in_child()  # An init ignores most signals, so the program must not be the init.


def hide_with_landlock(paths: Sequence[Path]) -> None:
    """Allow everything beside the paths. Landlock also keeps a process out of the memory and environment of others.

    Landlock can only allow, and a folder's rights extend to all that it holds. So the program can create no file
    directly in a folder above a hidden path.
    """
    version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    rights = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    scopes = _SCOPE_SIGNALS if version >= _FIRST_VERSION_WITH_SCOPES else 0
    attributes = struct.pack("QQQ", rights, 0, scopes)
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)

    def allow(path: Path, allowed: int) -> None:
        with contextlib.suppress(OSError):  # A file may be deleted at any time.
            descriptor = os.open(path, getattr(os, "O_PATH", 0) | os.O_NOFOLLOW)
            try:
                _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed & rights, descriptor), 0)
            finally:
                os.close(descriptor)

    allow(Path("/"), _LIST_FOLDER)
    above = {folder for path in paths for folder in path.parents}
    for folder in above:
        if not any(folder.is_relative_to(path) for path in paths):
            for entry in set(folder.iterdir()) - above - set(paths):
                if not entry.is_symlink():
                    allow(entry, rights if entry.is_dir() else _RIGHTS_OF_A_FILE)
    _drop_privileges()
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    if _can_read(Path(f"/proc/{os.getppid()}/environ")):
        raise PermissionError("the environment of other processes is still readable")


_MECHANISMS: dict[str, Callable[[Sequence[Path]], None]] = {
    NAMESPACES: hide_with_namespaces,
    LANDLOCK: hide_with_landlock,
}


def hide(mechanism: str, paths: Sequence[Path]) -> None:
    """Apply a mechanism and test it, because one can fail without an error. Raises OSError if it does not work."""
    disks = [path for path in Path("/dev").iterdir() if not path.is_symlink() and path.is_block_device()]
    paths = [*paths, *(disk for disk in disks if os.access(disk, os.R_OK))]  # Root could read any file from its disk.
    _MECHANISMS[mechanism](paths)
    for path in paths:
        if _can_read(path):
            raise PermissionError(f"{path} is still readable")


def works(mechanism: str, paths: Sequence[Path]) -> bool:
    """Try a mechanism in a child process, because even a failed attempt cannot be undone."""
    if sys.platform != "linux":
        return False
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    exit_code = 1
    try:
        hide(mechanism, paths)
        exit_code = 0
    finally:
        os._exit(exit_code)


def _can_read(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(file.read(1))
    return False


def _continue_in_child() -> None:
    """Return in a child process. The parent waits, and exits with the child's code."""
    if child := os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The program gets this signal too, and is given time to end.
        while (ended := os.wait())[0] != child:
            pass
        exit_code = os.waitstatus_to_exitcode(ended[1])
        os._exit(exit_code if exit_code >= 0 else 128 - exit_code)
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _drop_privileges() -> None:
    """Give up all capabilities for good. With them, a program could undo a mount or read another process's memory."""
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("capset", struct.pack("Ii", _CAPABILITIES_VERSION_3, 0), bytes(24))


def _call(function: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library. Raises OSError if it fails."""
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = int(getattr(ctypes.CDLL(None, use_errno=True), function)(*values))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function} failed: {os.strerror(ctypes.get_errno())}")
    return result


def main() -> None:
    mechanism, paths_json, *program = sys.argv[1:]
    paths = [Path(path) for path in json.loads(paths_json)]
    if mechanism == "choose":
        print(next((name for name in _MECHANISMS if works(name, paths)), NONE))
        return
    try:
        if mechanism != NONE:
            _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            hide(mechanism, paths)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores this signal, and a program would inherit that.
        os.execv(program[0], program)
    except OSError as error:
        sys.exit(f"cannot start {program[0]}: {error}")


if __name__ == "__main__":
    main()
