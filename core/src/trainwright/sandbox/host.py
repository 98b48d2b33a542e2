"""The trusted side of the sandbox. It starts the confined guest process, talks to it and enforces its limits."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ..rollout.environment import EnvironmentFault
from .clock import FairClock
from .errors import SandboxUnavailable
from .launch import forked_guest, new_guest
from .libraries import find_libraries

MIB = 1 << 20
_START_SECONDS = 60.0
_TICK_SECONDS = 0.05
_GRACE_SECONDS = 0.3
_MOST_REQUESTS_A_CALL = 4


@dataclass(frozen=True)
class SandboxLimits:
    """What the guest may use. The sizes are in bytes."""

    call_seconds: float = 5.0
    memory: int = 1024 * MIB
    reply: int = MIB
    scratch: int = 16 * MIB
    scratch_entries: int = 256


class Sandbox:
    """A confined process with a private copy of a job's files. Nothing that the process replies is trusted.

    Raises SandboxUnavailable if this machine cannot confine the process, unless `unsafe` is set. The copy is made in
    `parent`, which is the system's temporary folder by default. The process may import `libraries`. It is forked from a
    server if it has any, or if `fork` is set, which pays off when many sandboxes are started.
    """

    unsafe_by_default: ClassVar[bool] = False
    """The default of `unsafe`, for a family's code, which has no settings. `--unsafe-no-sandbox` sets it."""

    def __init__(
        self,
        files: Mapping[str, str],
        *,
        limits: SandboxLimits | None = None,
        unsafe: bool | None = None,
        parent: Path | None = None,
        libraries: tuple[str, ...] = (),
        fork: bool = False,
    ) -> None:
        self.limits = limits or SandboxLimits()
        self.unsafe = self.unsafe_by_default if unsafe is None else unsafe
        self.parent = parent
        self.last_call_seconds = 0.0
        """How long the latest call took, or 0 if it was too short to be timed."""
        self.on_request: Callable[[Any], Any] | None = None
        """Answers what the guest asks of the host during a call. That time does not count against the call."""
        self._buffer = bytearray()
        uses_async = bool(libraries) or any("async" in text for name, text in files.items() if name.endswith(".py"))
        with contextlib.ExitStack() as stack:
            root = Path(tempfile.mkdtemp(prefix="trainwright-", dir=parent)).resolve()
            stack.callback(_remove, root)
            self._scratch = root / "scratch"
            self._write_files(root, files)
            guest = stack.enter_context(forked_guest(libraries) if libraries or fork else new_guest())
            self._process, self._to_guest, self._from_guest = guest.process, guest.requests, guest.replies
            os.set_blocking(self._to_guest, False)
            self.layers: tuple[str, ...] = self._confine(root, libraries, event_loop=uses_async)
            """The layers of confinement that were applied, such as "landlock"."""
            self._stack = stack.pop_all()

    def _write_files(self, root: Path, files: Mapping[str, str]) -> None:
        for folder in (self._scratch, root / "workspace"):
            folder.mkdir()
        (root / "canary").touch()
        for name, text in files.items():
            path = root / "workspace" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())

    def _confine(self, root: Path, libraries: tuple[str, ...], *, event_loop: bool) -> tuple[str, ...]:
        setup = {
            "workspace": str(root / "workspace"),
            "scratch": str(self._scratch),
            "canary": str(root / "canary"),
            "libraries": list(find_libraries(libraries).paths.values()),
            "memory": self.limits.memory,
            "file_size": self.limits.scratch,
            "event_loop": event_loop,
        }
        try:
            report = self._result(self._exchange(setup, _START_SECONDS))
        except EnvironmentFault as fault:
            raise SandboxUnavailable(f"the sandbox's process did not start: {fault}") from None
        if report["open"] and not self.unsafe:
            raise SandboxUnavailable(
                f"this machine cannot keep agent code from {' or '.join(report['open'])}. That takes macOS, or "
                "Linux 5.13 or later with Landlock and seccomp. To run it unconfined, pass --unsafe-no-sandbox"
            )
        return tuple(report["layers"])

    def ask(self, do: str, seconds: float | None = None, /, **arguments: Any) -> Any:
        """Call the guest's method named `do` and return its result. Raises EnvironmentFault if the call fails."""
        seconds = self.limits.call_seconds if seconds is None else seconds
        reply = self._exchange({"do": do, **arguments}, seconds)
        for _ in range(_MOST_REQUESTS_A_CALL):
            if "request" not in reply or self.on_request is None:
                break
            reply = self._exchange(self.on_request(reply["request"]), seconds)
        if "request" in reply:
            self._process.send_signal(signal.SIGKILL)
            raise EnvironmentFault("output", f"a call may use run_isolated {_MOST_REQUESTS_A_CALL} times", fatal=True)
        return self._result(reply)

    def _exchange(self, request: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        self._process.send_signal(signal.SIGCONT)
        try:
            line = self._transfer(json.dumps(request).encode() + b"\n", seconds)
            if line is None:
                raise EnvironmentFault("timeout", f"no reply within {seconds:g} s", self._where_stuck(), fatal=True)
            reply = _decode(line)
        except EnvironmentFault:
            self._process.send_signal(signal.SIGKILL)
            raise
        # The guest is paused between calls. Otherwise code that forged an early reply could run without a time limit.
        self._process.send_signal(signal.SIGSTOP)
        return reply

    def _result(self, reply: Mapping[str, Any]) -> Any:
        if "fault" not in reply:
            return reply.get("value")
        fault = as_fault(reply["fault"])
        if fault.code == "memory":
            message = f"out of memory: the limit is {self.limits.memory // MIB} MiB"
            raise EnvironmentFault("memory", message, fault.line, fatal=True)
        raise fault

    def _transfer(self, outgoing: bytes, seconds: float) -> bytes | None:
        """Send bytes and return the next line of reply, or None if time runs out. The guest cannot block either."""
        began, clock = time.monotonic(), None
        self.last_call_seconds = 0.0
        with selectors.PollSelector() as selector:
            selector.register(self._from_guest, selectors.EVENT_READ)
            if outgoing:
                selector.register(self._to_guest, selectors.EVENT_WRITE)
            while outgoing or b"\n" not in self._buffer:
                ready = selector.select(_TICK_SECONDS)
                for key, _ in ready:
                    if key.fd == self._from_guest:
                        self._receive()
                        continue
                    outgoing = self._send(outgoing)
                    if not outgoing:
                        selector.unregister(self._to_guest)
                self._check_scratch()
                if time.monotonic() - began < _TICK_SECONDS:  # Most calls are too short to need a clock.
                    continue
                clock = clock or FairClock(_TICK_SECONDS, pid=self._process.pid)
                self._process.send_signal(signal.SIGCONT)  # Someone else may have paused the guest.
                self.last_call_seconds = clock.read()
                if self.last_call_seconds > seconds and (outgoing or b"\n" not in self._buffer):
                    return None
        line, _, self._buffer = self._buffer.partition(b"\n")
        return bytes(line)

    def _send(self, data: bytes) -> bytes:
        """Write as much as the pipe takes, and return the rest."""
        try:
            return data[os.write(self._to_guest, data) :]
        except BlockingIOError:
            return data
        except BrokenPipeError:
            raise self._exited() from None

    def _receive(self) -> None:
        chunk = os.read(self._from_guest, 1 << 16)
        if not chunk:
            raise self._exited()
        self._buffer += chunk
        if len(self._buffer) > self.limits.reply:
            raise EnvironmentFault("output", f"a result is larger than {self.limits.reply // 1024} KiB", fatal=True)

    def _exited(self) -> EnvironmentFault:
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_GRACE_SECONDS)
        return EnvironmentFault("crashed", f"the process ended with status {status}", fatal=True)

    def _where_stuck(self) -> int | None:
        """Interrupt the guest, and return the line of environment.py that it was running."""
        self._process.send_signal(signal.SIGUSR1)
        with contextlib.suppress(EnvironmentFault):
            return as_fault(_decode(self._transfer(b"", _GRACE_SECONDS) or b"").get("fault")).line
        return None

    def _check_scratch(self) -> None:
        size = 0
        try:
            for count, entry in enumerate(_walk(str(self._scratch)), 1):
                with contextlib.suppress(FileNotFoundError):
                    size += entry.stat(follow_symlinks=False).st_size
                if count > self.limits.scratch_entries or size > self.limits.scratch:
                    break
            else:
                return
        except FileNotFoundError:
            return
        except OSError:
            pass  # A folder that cannot be listed could hide anything.
        allowed = f"{self.limits.scratch // MIB} MiB in {self.limits.scratch_entries} readable files and folders"
        raise EnvironmentFault("output", f"the scratch folder may hold {allowed}", fatal=True)

    def close(self) -> None:
        """End the process and delete its files."""
        self._stack.close()


def as_fault(report: object) -> EnvironmentFault:
    """Convert the guest's description of an error, which may have any shape, into an exception."""
    if not isinstance(report, dict):
        return protocol_violation()
    line = report.get("line")
    message = str(report.get("message"))[:1000].encode(errors="replace").decode()
    code = str(report.get("code"))
    return EnvironmentFault(code if code.isidentifier() else "raised", message, line if type(line) is int else None)


def was_killed(fault: EnvironmentFault) -> bool:
    """Return whether the guest was ended by a signal that may have come from the system or from a person."""
    signals = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    return fault.fatal and fault.code == "crashed" and str(fault).endswith(tuple(f" -{int(s)}" for s in signals))


def protocol_violation() -> EnvironmentFault:
    """Return the fault for a reply that the guest program itself would never send."""
    return EnvironmentFault("crashed", "the code interfered with the sandbox's pipe", fatal=True)


def _decode(line: bytes) -> dict[str, Any]:
    try:
        reply = json.loads(line)
    except (ValueError, RecursionError):
        raise protocol_violation() from None
    if not isinstance(reply, dict):
        raise protocol_violation()
    return reply


def _walk(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)


def _remove(root: Path) -> None:
    try:
        shutil.rmtree(root)
    except (OSError, RecursionError):  # Folders that are unreadable, or nested too deeply for Python.
        subprocess.run(["chmod", "-R", "u+rwx", root], check=False, capture_output=True)
        subprocess.run(["rm", "-rf", root], check=False, capture_output=True)
