"""Runs code that a model wrote, in a sandbox that nothing else shares."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..rollout.environment import EnvironmentFault
from .host import MIB, Sandbox, SandboxLimits, was_killed

MAX_SECONDS = 5.0
_MEMORY = 256 * MIB
_FILE_NAME = re.compile(r"(\w[\w.-]{0,59}/){0,3}\w[\w.-]{0,59}")
_parent_folder: ContextVar[Path | None] = ContextVar("parent_folder", default=None)

FunctionCall = tuple[str, Sequence[Any]]
"""A function's name, as in "module.function", and its arguments, which must be plain JSON."""


def run_isolated(files: Mapping[str, str], calls: Sequence[FunctionCall], seconds: float = 1.0) -> list[dict[str, Any]]:
    """Call functions that the Python `files` define, in a new sandbox with only the standard library.

    Returns `{"value": ...}` or `{"error": "..."}` for each call. The calls share the `seconds`. A call that runs out of
    time or memory, or ends the process, gets an error, and so do the calls after it. The code can report any value that
    it likes, so compare the values with the right ones out here. Raises ValueError for an invalid file name.
    """
    return run_calls(files, calls, seconds, unsafe=Sandbox.unsafe_by_default, parent=_parent_folder.get())


@contextlib.contextmanager
def isolating_in(folder: Path) -> Iterator[None]:
    """Keep the files of `run_isolated` in this folder. They may be hidden items, which belong inside the home."""
    token = _parent_folder.set(folder)
    try:
        yield
    finally:
        _parent_folder.reset(token)


def run_calls(
    files: Mapping[str, str], calls: Sequence[FunctionCall], seconds: float, *, unsafe: bool, parent: Path | None
) -> list[dict[str, Any]]:
    """Do the work of `run_isolated`. The sandbox's files are kept in `parent`."""
    for name in files:
        if not _FILE_NAME.fullmatch(name) or any(other.startswith(f"{name}/") for other in files):
            raise ValueError(f"{name[:80]!r} is not a valid name for a file")
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"seconds must be above 0, and at most {MAX_SECONDS:g}")
    limits = SandboxLimits(call_seconds=seconds, memory=_MEMORY)
    for may_retry in (True, False):
        outcomes: list[dict[str, Any]] = []
        with contextlib.closing(Sandbox(files, limits=limits, unsafe=unsafe, parent=parent, fork=True)) as sandbox:
            fault = _call_each(sandbox, calls, outcomes)
        if not (fault and was_killed(fault) and may_retry):  # A kill may have come from outside.
            break
    error = f"the code took more than {seconds:g} s" if fault and fault.code == "timeout" else str(fault)
    return outcomes + [{"error": error} for _ in calls[len(outcomes) :]]


def _call_each(
    sandbox: Sandbox, calls: Sequence[FunctionCall], outcomes: list[dict[str, Any]]
) -> EnvironmentFault | None:
    """Append the outcome of each call, until a fault ends the sandbox. Returns that fault."""
    seconds_left = sandbox.limits.call_seconds
    for function, arguments in calls:
        try:
            value = sandbox.ask("call_function", seconds_left, function=function, arguments=list(arguments))
            outcomes.append({"value": value})
        except EnvironmentFault as fault:
            if fault.fatal:
                return fault
            outcomes.append({"error": str(fault)})
        seconds_left -= sandbox.last_call_seconds
    return None
