"""A runner is a process that runs jobs one after another, so later jobs reuse the models that the first one loaded.

The controller sends each job over a socket, with the job's open log and locks. The runner closes them when the job
ends. It exits when the socket closes, so if the controller is killed, the runner finishes its current job and stops.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn

from trainwright import run_bundle

_MAX_PATH_BYTES = 1 << 14
_MAX_DESCRIPTORS = 64


class Runner:
    """Starts a runner process, and sends jobs to it."""

    def __init__(self, environment: Mapping[str, str], log: IO[bytes]) -> None:
        self._socket, runner_socket = socket.socketpair()
        with runner_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(runner_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[runner_socket.fileno()],
                start_new_session=True,
            )

    def send_job(self, folder: Path, log: IO[bytes], locks: Sequence[IO[bytes]]) -> bool:
        """Send the job in `folder`. Return False if the process has exited or is exiting.

        When the job ends, the runner releases `locks` in the order given.
        """
        descriptors = [file.fileno() for file in (log, *locks)]
        try:
            socket.send_fds(self._socket, [os.fsencode(folder)], descriptors)
        except OSError:
            return False
        return True

    def close(self) -> None:
        """Let the process exit once it has finished its current job."""
        self._socket.close()


def serve(socket_descriptor: int) -> NoReturn:
    """Run the jobs that arrive on the socket, until it closes or a job leaves this process unfit for another."""
    with socket.socket(fileno=socket_descriptor) as controller:
        controller.set_inheritable(False)
        while True:
            folder, descriptors, _, _ = socket.recv_fds(controller, _MAX_PATH_BYTES, _MAX_DESCRIPTORS)
            if not folder:
                break
            log = descriptors[0]
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log, stream.fileno())
            is_reusable = run_bundle(Path(os.fsdecode(folder)))
            sys.stdout.flush()
            if not is_reusable:
                break
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)  # A normal exit spends seconds shutting torch down, and the GPU would stay locked meanwhile.
