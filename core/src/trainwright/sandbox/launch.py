"""Starts the guest's process, either as a new interpreter or as a fork of one that has imported its libraries."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from .errors import SandboxUnavailable
from .libraries import find_libraries

_IMPORT_SECONDS = 600.0
_EXIT_SECONDS = 5.0
# The parent folder is mounted as an empty package, so that the guest does not run that folder's __init__.py.
_BOOT = "import sys, types; box = sys.modules['_box'] = types.ModuleType('_box'); box.__path__ = [sys.argv.pop()]; "
_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "TZ": "UTC"}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Process(Protocol):
    """The part of `subprocess.Popen` that the host uses."""

    @property
    def pid(self) -> int: ...

    def send_signal(self, sig: int, /) -> None: ...

    def wait(self, timeout: float, /) -> int: ...


@dataclass(frozen=True)
class GuestProcess:
    """A guest that has not confined itself yet, with the file descriptors of its two pipes."""

    process: Process
    requests: int
    replies: int


@contextlib.contextmanager
def new_guest() -> Iterator[GuestProcess]:
    """Start a new interpreter as a guest, and kill it afterwards."""
    # When a shell exits, the kernel hangs up each of its process groups that has a paused member. So the guest gets a
    # group of its own on Linux, where it still ends with its parent.
    group = 0 if sys.platform == "linux" else None
    with _start_python("guest", stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=group) as process:
        try:
            assert process.stdin and process.stdout
            yield GuestProcess(process, process.stdin.fileno(), process.stdout.fileno())
        finally:
            process.kill()


@contextlib.contextmanager
def forked_guest(libraries: tuple[str, ...]) -> Iterator[GuestProcess]:
    """Fork a guest that has imported these libraries, and kill it afterwards. Raises SandboxUnavailable."""
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as guests_ends:
            (guests_requests, requests), (replies, guests_replies) = os.pipe(), os.pipe()
            for descriptor in (requests, replies):
                stack.callback(os.close, descriptor)
            for descriptor in (guests_requests, guests_replies):
                guests_ends.callback(os.close, descriptor)
            status, monitors_status = socket.socketpair()
            stack.enter_context(status)
            guests_ends.enter_context(monitors_status)
            start_fork_server(libraries).fork([guests_requests, guests_replies, monitors_status.fileno()])
        process = _ForkedProcess(status)
        stack.callback(process.end)
        yield GuestProcess(process, requests, replies)


class ForkServer:
    """The host's handle on the program in `fork_server.py`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        libraries = find_libraries(names)
        argument = json.dumps({"paths": libraries.paths, "preloaded": libraries.preloaded})
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = _start_python("fork_server", argument, stdin=theirs, stdout=subprocess.DEVNULL)
        atexit.register(self.close)
        reply = _read_line(self._socket, _IMPORT_SECONDS)
        if failure := json.loads(reply) if reply else "the import did not finish":
            self.close()
            raise SandboxUnavailable(f"the sandbox could not import {', '.join(names) or 'its own code'}: {failure}")

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self, descriptors: list[int]) -> None:
        """Ask for a guest that uses these two pipes, and whose status is reported on this socket."""
        socket.send_fds(self._socket, [b"."], descriptors)

    def close(self) -> None:
        self._socket.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


_servers: dict[tuple[str, ...], ForkServer] = {}
_servers_lock = threading.Lock()


def start_fork_server(libraries: tuple[str, ...]) -> ForkServer:
    """Return this process's fork server for these libraries, and first start it if it is not running."""
    with _servers_lock:
        if libraries not in _servers or not _servers[libraries].is_running:
            _servers[libraries] = ForkServer(libraries)
        return _servers[libraries]


class _ForkedProcess:
    """A guest that is another process's child. That process reports on `status`."""

    def __init__(self, status: socket.socket) -> None:
        self._status = status
        self._exit_status: int | None = None
        if not (line := _read_line(status, _IMPORT_SECONDS)):
            raise SandboxUnavailable("the sandbox's fork server did not start a process")
        self.pid = int(line)

    def send_signal(self, number: int) -> None:
        if self._poll(0) is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self, timeout: float) -> int:
        if (exit_status := self._poll(timeout)) is None:
            raise subprocess.TimeoutExpired("the guest", timeout)
        return exit_status

    def end(self) -> None:
        """Kill the guest, and wait until it can no longer touch its files."""
        self.send_signal(signal.SIGKILL)
        self._poll(_EXIT_SECONDS)

    def _poll(self, seconds: float) -> int | None:
        if self._exit_status is None and (line := _read_line(self._status, seconds)) is not None:
            self._exit_status = int(line) if line else -signal.SIGKILL  # A guest is killed if its monitor ends.
        return self._exit_status


def _read_line(connection: socket.socket, seconds: float) -> bytes | None:
    """Return the next line, which is empty if the other end has closed, or None if none comes in time."""
    connection.settimeout(seconds)
    try:
        with connection.makefile("rb", buffering=0) as stream:
            return stream.readline() if connection.recv(1, socket.MSG_PEEK) else b""
    except (TimeoutError, BlockingIOError):
        return None


def _start_python(program: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run one of this package's programs, without site-packages and without this process's environment variables."""
    variables = _VARIABLES | _ONE_THREAD
    if "LD_LIBRARY_PATH" in os.environ:  # Some builds of Python cannot start without it.
        variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    command = [sys.executable, "-S", "-s", "-P", "-B", "-c", f"{_BOOT}from _box.sandbox.{program} import main; main()"]
    return subprocess.Popen(
        [*command, *arguments, str(Path(__file__).parents[1])], cwd="/", env=variables, bufsize=0, **options
    )
