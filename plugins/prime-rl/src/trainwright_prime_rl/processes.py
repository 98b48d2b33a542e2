"""Starts programs that cannot outlive this process, and finds ports for them to listen on."""

import contextlib
import random
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from trainwright import InfrastructureFault

# These ports stay below the kernel's range for outgoing connections, even after prime-rl's router adds 21000.
_BASE_PORTS = range(10_000, 11_700, 10)
_SUPERVISOR_SCRIPT = Path(__file__).with_name("process_supervisor.py")


class ProcessTree:
    """A command that runs in `folder` under `process_supervisor.py`, with its stdout and stderr sent to `output`.

    The command and all its descendants are killed when the `with` block ends, or when this process dies.
    """

    def __init__(
        self, command: Sequence[str | Path], folder: Path, environment: Mapping[str, str], output: IO[Any] | None
    ) -> None:
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", _SUPERVISOR_SCRIPT, *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            close_fds=False,  # The supervisor must inherit the GPU locks.
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Closing the supervisor's standard input tells it to kill the tree.
        self._supervisor.communicate()

    def wait(self, seconds: float = 0) -> int | None:
        """Wait up to `seconds` for the whole tree to exit. Return the command's status, or None if it still runs."""
        try:
            return self._supervisor.wait(seconds)
        except subprocess.TimeoutExpired:
            return None


def find_free_port(offsets: Sequence[int] = (0,)) -> int:
    """Return a port such that `port + offset` is free for every offset. Raise InfrastructureFault if there is none.

    Ports are tried in random order, because other jobs on this machine may be choosing theirs at the same time.
    """
    for port in random.SystemRandom().sample(_BASE_PORTS, len(_BASE_PORTS)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for offset in offsets:
                listener = sockets.enter_context(socket.socket())
                listener.bind(("127.0.0.1", port + offset))
            return port
    raise InfrastructureFault(
        f"no port from {_BASE_PORTS.start} to {_BASE_PORTS.stop} is free. Stop some of the programs that use them"
    )
