"""A script that runs a command, and kills every process that the command started.

The processes are killed when the command exits, when this script receives a signal, or when its standard input closes,
which also happens if the parent process dies.

Killing a process group would not be enough, because torchrun starts its subprocesses in new sessions. A `finally` block
in the job runner would not be enough either, because the runner itself can be killed. This script also inherits the
runner's GPU locks, so the GPUs stay reserved until the last process has exited.
"""

import contextlib
import ctypes
import select
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.05
_STATUS_NOT_STARTED = 127


def supervise(command: list[str]) -> int:
    """Run a command and return its exit status. As in a shell, death by signal N gives the status 128 + N."""
    if sys.platform == "linux":
        # A subreaper adopts orphaned descendants, so that they can still be found and killed.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), None, None, None)
    received_signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: received_signals.append(number))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return _STATUS_NOT_STARTED
    try:
        while (code := child.poll()) is None:
            if received_signals or _stdin_closes_within(_POLL_SECONDS):
                return 128 + signal.SIGTERM
        return code if code >= 0 else 128 - code
    finally:
        _kill_descendants()


def _stdin_closes_within(seconds: float) -> bool:
    # The parent never writes to the pipe, so the pipe becomes readable only when it is closed.
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)


def _kill_descendants() -> None:
    """Send SIGTERM to each descendant, then SIGKILL after a grace period, and wait until none is left."""
    deadline = time.monotonic() + _GRACE_SECONDS
    terminated: set[psutil.Process] = set()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in terminated:
                    terminated.add(process)
                    process.terminate()
        psutil.wait_procs(descendants, timeout=_POLL_SECONDS)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
