"""A process that runs jobs one after another, so that what the first one loaded serves the rest.

Each job comes over a socket with its log and its locks, and the locks are closed when it has ended. The process leaves
when the socket is closed, so it finishes the job of a controller that was killed, and nothing more.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn

from trainwright import run_bundle

_PATH_BYTES, _MOST_FILES = 1 << 14, 64


class Runner:
    def __init__(self, environment: Mapping[str, str], log: IO[bytes]) -> None:
        self._line, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def give(self, folder: Path, log: IO[bytes], locks: Sequence[IO[bytes]]) -> bool:
        """False if the process has left, or is leaving. The locks are freed in this order."""
        try:
            socket.send_fds(self._line, [os.fsencode(folder)], [file.fileno() for file in (log, *locks)])
        except OSError:
            return False
        return True

    def dismiss(self) -> None:
        self._line.close()


def serve(descriptor: int) -> NoReturn:
    with socket.socket(fileno=descriptor) as line:
        line.set_inheritable(False)
        while True:
            folder, files, _, _ = socket.recv_fds(line, _PATH_BYTES, _MOST_FILES)
            if not folder:
                break
            for stream in (sys.stdout, sys.stderr):
                os.dup2(files[0], stream.fileno())
            fit = run_bundle(Path(os.fsdecode(folder)))
            sys.stdout.flush()
            if not fit:
                break
            for file in files:
                os.close(file)
    os._exit(0)  # Tearing torch down takes seconds, during which the device would stay taken.
