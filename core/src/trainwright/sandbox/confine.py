"""Permanently removes the calling process's access to files, sockets and other processes."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import resource
import signal
import socket
import struct
import sys

from . import seccomp

# These modules load system libraries, so they are imported before confinement. The system's library folders cannot be
# left readable, because they may hold site-packages.
_PRELOADED = ("binascii", "zlib", "_bz2", "_lzma", "_hashlib", "_blake2", "_decimal", "_sqlite3", "_uuid", "pyexpat")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE, _READ, _LIST, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(1, 6))
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14


def preload_standard_library() -> None:
    """Import the modules that could not be imported after confinement."""
    for module in _PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def confine(workspace: str, scratch: str, libraries: list[str], memory: int, file_size: int) -> list[str]:
    """Apply every layer of confinement that this system supports, and return the names of those that were applied.

    The paths in `libraries` stay readable. What those libraries have loaded does not count against `memory`.
    """
    preload_standard_library()
    if libraries:
        with contextlib.suppress(FileNotFoundError), open("/proc/self/statm") as sizes:
            memory += int(sizes.read().split()[0]) * resource.getpagesize()
    layers = ["rlimits"] if _set_resource_limits(memory, file_size) else []
    library = [os.path.realpath(path) for path in sys.path if os.path.isdir(path)]
    readable = [workspace, "/dev/urandom", *libraries]
    for folder in library:
        entries = [entry for entry in os.scandir(folder) if entry.name not in _PACKAGE_FOLDERS]
        readable += [entry.path for entry in entries if not entry.is_symlink()]
    system = os.uname().sysname
    if system == "Linux":
        libc = ctypes.CDLL(None, use_errno=True)
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), None, None, None)
        libc.prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), None, None, None)
        if _landlock(libc, library, readable, scratch):
            layers.append("landlock")
        if seccomp.restrict(libc):
            layers.append("seccomp")
    elif system == "Darwin" and _seatbelt(library, readable, scratch):
        layers.append("seatbelt")
    return layers


def still_accessible(canary: str) -> list[str]:
    """Try to read a forbidden file and to open a socket, and name what succeeded. A layer can fail without an error."""
    found = []
    with contextlib.suppress(PermissionError), open(canary, "rb"):
        found.append("files")
    with contextlib.suppress(PermissionError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        if os.uname().sysname == "Darwin":  # Seatbelt refuses a socket's use, not its creation.
            probe.bind(("127.0.0.1", 0))
        found.append("the network")
    return found


def _set_resource_limits(memory: int, file_size: int) -> bool:
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_FSIZE: file_size,
        resource.RLIMIT_AS: memory,
    }
    complete = True
    for kind, value in limits.items():
        try:
            resource.setrlimit(kind, (value, value))
        except (ValueError, OSError):
            complete = False
    return complete


def _landlock(libc: ctypes.CDLL, listable: list[str], readable: list[str], scratch: str) -> bool:
    """Restrict file access with Linux's Landlock. Returns False if the kernel does not support it."""

    def call(number: int, *arguments: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments))))

    version = call(_CREATE_RULESET, None, 0, 1)
    if version < 1:
        return False
    handled = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    ruleset = call(_CREATE_RULESET, struct.pack("Q", handled), 8, 0)
    if ruleset < 0:
        return False
    own = _READ | _LIST | _WRITE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE
    rules = [(path, _LIST) for path in listable]
    rules += [(path, _READ | _LIST if os.path.isdir(path) else _READ) for path in readable]
    rules += [(scratch, own), (os.devnull, _READ | _WRITE)]
    for path, access in rules:
        descriptor = os.open(path, getattr(os, "O_PATH", 0))
        call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", access & handled, descriptor), 0)
        os.close(descriptor)
    restricted = call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return restricted


def _seatbelt(listable: list[str], readable: list[str], scratch: str) -> bool:
    """Confine the process with macOS's Seatbelt, the mechanism behind `sandbox-exec`."""

    def paths(kind: str, names: list[str]) -> str:
        return " ".join(f"({kind} {json.dumps(os.path.realpath(name), ensure_ascii=False)})" for name in names)

    profile = (
        "(version 1) (deny default) (allow file-read-metadata)"
        f"(allow file-read* {paths('literal', listable)} {paths('subpath', readable)})"
        f"(allow file-map-executable {paths('subpath', readable[1:])})"
        f"(allow file-read* file-write* {paths('subpath', [scratch, os.devnull])})"
    )
    system = ctypes.CDLL("/usr/lib/libSystem.dylib")
    return bool(system.sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(ctypes.c_char_p())) == 0)
