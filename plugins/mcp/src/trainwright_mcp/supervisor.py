"""A script that runs a program, and leaves none of its processes behind.

    supervisor.py FOLDER PROGRAM...

The program is stopped when the script's standard input closes, which also happens if the controller is killed. The
script then deletes FOLDER, and exits with the program's code.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05
_SECONDS_TO_END = 2


def supervise(program: list[str]) -> int:
    """Run a program until it ends or must be stopped, and return its exit code."""
    if sys.platform == "linux":  # A process that detaches from its parent then becomes a child of this one.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), None, None, None)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    process = subprocess.Popen(program, stdin=subprocess.DEVNULL, start_new_session=True)
    while process.poll() is None and not signals and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    exit_code = process.returncode
    _end_descendants(process.pid)
    if exit_code is None:
        return 128 + signal.SIGTERM
    return exit_code if exit_code >= 0 else 128 - exit_code


def _end_descendants(group: int) -> None:
    number = signal.SIGTERM
    while descendants := psutil.Process().children(recursive=True):
        signalled = []
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.send_signal(number)
                signalled.append(descendant)
        if not signalled and number == signal.SIGKILL:  # Those that are left belong to another user.
            break
        psutil.wait_procs(signalled, timeout=_SECONDS_TO_END)
        number = signal.SIGKILL
    if sys.platform != "linux":  # There, only its process group reveals a process that has lost its parent.
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def main() -> None:
    folder, *program = sys.argv[1:]
    try:
        sys.exit(supervise(program))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
