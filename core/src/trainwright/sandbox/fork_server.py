"""A process that imports libraries once, and then forks a guest whenever the host asks for one.

Importing a library can take seconds, and a fork takes milliseconds. A fork also leaves behind any thread that a library
has started, which matters because confinement applies only to the thread that asks for it. The server itself never runs
untrusted code, so no guest can affect a later one.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import NoReturn

from . import confine, guest


def main() -> None:
    """Serve the socket that is standard input, until the host closes it. The argument describes the libraries."""
    libraries = json.loads(sys.argv.pop())
    host = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with tempfile.TemporaryDirectory(prefix="trainwright-libraries-") as folder:
        # This folder stands in for site-packages, so that no other installed package can be found.
        for name, path in libraries["paths"].items():
            os.symlink(path, os.path.join(folder, name))
        sys.path.append(folder)
        os.environ["HOME"] = folder  # Otherwise a library could load the user's credentials into every guest's memory.
        try:
            _import_libraries(libraries["preloaded"])
        except Exception as error:
            host.sendall(json.dumps(f"{type(error).__name__}: {error}").encode() + b"\n")
            return
        host.sendall(b"null\n")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the monitors.
        while descriptors := socket.recv_fds(host, 1, 3)[1]:
            if os.fork() == 0:
                host.close()
                _monitor_guest(*descriptors)
            for descriptor in descriptors:
                os.close(descriptor)


def _import_libraries(modules: list[str]) -> None:
    sys.dont_write_bytecode = False  # Some installers leave the compiling to the first import.
    for module in modules:
        importlib.import_module(module)
    sys.dont_write_bytecode = True
    confine.preload_standard_library()
    gc.freeze()  # Otherwise each guest's first collection would copy most of the server's memory.


def _monitor_guest(requests: int, replies: int, status_descriptor: int) -> NoReturn:
    """Fork a guest, and tell the host its id and later its exit status. The guest ends when the host hangs up."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        status = socket.socket(fileno=status_descriptor)
        pid = os.fork()
        if pid == 0:
            status.close()
            _become_guest(requests, replies)
        os.close(requests)
        os.close(replies)
        threading.Thread(target=_kill_after_hang_up, args=(pid, status), daemon=True).start()
        status.sendall(b"%d\n" % pid)
        status.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _kill_after_hang_up(pid: int, status: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):
        status.recv(1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _become_guest(requests: int, replies: int) -> NoReturn:
    try:
        os.dup2(requests, 0)
        os.dup2(replies, 1)
        for descriptor in map(int, os.listdir("/dev/fd")):  # A library may have left a file or a socket open.
            if descriptor > 2:
                os.closerange(descriptor, descriptor + 1)
        if sys.platform == "linux":
            os.setpgid(0, 0)
        guest.main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
