"""The program inside the sandbox, and the only one that imports environment.py.

It reads one JSON request on each line, and writes one JSON reply.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from .agent_module import AgentModule, describe_error
from .confine import confine, still_accessible


class TimeIsUp(BaseException):
    """Raised inside the agent's code when its time is up, so that the traceback shows where the code was stuck."""


def _interrupt(number: int, frame: types.FrameType | None) -> None:
    raise TimeIsUp


class _Host:
    """The pipes to the host. They move to other descriptors, so that print() and input() cannot touch them."""

    def __init__(self) -> None:
        self.requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)

    def send(self, reply: dict[str, Any]) -> None:
        self._replies.write(json.dumps(reply).encode() + b"\n")
        self._replies.flush()

    def run_isolated(self, files: Mapping[str, str], calls: Sequence[Any], seconds: float = 1.0) -> Any:
        """Have the host do `trainwright.run_isolated`, because confined code cannot start a process."""
        self.send({"request": {"files": dict(files), "calls": list(calls), "seconds": seconds}})
        answer = json.loads(self.requests.readline())
        if "refused" in answer:
            raise ValueError(answer["refused"])
        return answer["outcomes"]


def main() -> None:
    host = _Host()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A launcher that stops its whole process tree must not make this look like a crash of the agent's code.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, _interrupt)

    setup = json.loads(host.requests.readline())
    canary = setup.pop("canary")
    os.chdir(setup["workspace"])
    os.environ.update(HOME=setup["scratch"], TMPDIR=setup["scratch"])
    if tempfile := sys.modules.get("tempfile"):  # The fork server has used another folder.
        vars(tempfile).update(tempdir=None)
    run_coroutine = None
    if setup.pop("event_loop"):  # Importing asyncio is slow, so it is left out unless the code may need it.
        from .event_loop import sandbox_event_loop

        run_coroutine = sandbox_event_loop().run_until_complete
    host.send({"value": {"layers": confine(**setup), "open": still_accessible(canary)}})

    # With this stand-in for the package, a family and its jobs get `run_isolated` in the same way.
    sys.modules["trainwright"] = types.ModuleType("trainwright")
    vars(sys.modules["trainwright"]).update(run_isolated=host.run_isolated)
    module = AgentModule(run_coroutine)
    for line in host.requests:
        request = json.loads(line)
        try:
            reply = {"value": getattr(module, request.pop("do"))(**request)}
        except BaseException as error:
            reply = {"fault": describe_error(error)}
        host.send(reply)
