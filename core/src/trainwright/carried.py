"""Runs a job inside another program, such as prime-rl, from the folder that `Recipe.carry` wrote.

That folder holds a copy of this module as `portable/carried.py`, beside copies of `rollout` and `sandbox`, so this
module uses only those and the standard library. The other program may drop a failed rollout silently, so every event
is also written to a journal that the trainer reads.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

from .rollout.call_formats import parse_call
from .rollout.concurrency import run_blocking
from .rollout.demonstrations import Demonstration, Demonstrations
from .rollout.environment import Environment, EnvironmentFault, Scored
from .rollout.messages import Message, Policy, Turn
from .rollout.plan import Plan
from .rollout.tools import Tool
from .sandbox.errors import SandboxUnavailable
from .sandbox.python_environment import Guest

__all__ = ["CarriedJob", "Message", "Tool", "Turn", "parse_call"]

DESCRIPTION = "job.json"
WORKSPACE = "workspace"
JOURNAL = "journal.jsonl"


class CarriedJob:
    """A job that was copied into `folder`.

    The sandbox starts with the first item or rollout, because many processes load a job only to check its config.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._description = json.loads((folder / DESCRIPTION).read_bytes())
        self._scratch = Path(self._description["scratch"]) if self._description["scratch"] else None
        self._environment: Environment | None = None
        self.plan = Plan.from_json(self._description["plan"])
        self.sampling: dict[str, Any] = self._description["sampling"]
        """The job's `temperature` and `max_tokens`."""

    def task(self, index: int) -> dict[str, Any]:
        """Return the item of the group at `index`."""
        with self._journal_failures():
            item = run_blocking(self.plan.item(self._open_environment(), index))
        self._write_journal(task={key: item[key] for key in ("prompt", "answer") if key in item})
        return item

    async def play(self, task: Mapping[str, Any], policy: Policy) -> Scored:
        """Roll a policy out on an item, and score the rollout by the job's rubric."""
        with self._journal_failures():
            scored = await self.plan.play(self._open_environment(), task, policy)
        self._write_journal(played=True)
        return scored

    async def demonstrations(self) -> AsyncIterator[list[Demonstration]]:
        """Yield the demonstrations of each step of a supervised stage."""
        demonstrations = Demonstrations(self._open_environment(), self.plan)
        for step in range(self.plan.steps):
            yield await demonstrations.batch(step)

    def close(self) -> None:
        """End the sandbox, if it was started."""
        if self._environment:
            self._environment.close()

    def _open_environment(self) -> Environment:
        if self._environment is None:
            workspace = self._folder / WORKSPACE
            files = {name: (workspace / name).read_bytes().decode() for name in self._description["files"]}
            guest = Guest(**self._description["guest"] | {"libraries": tuple(self._description["guest"]["libraries"])})
            self._environment = guest.open(files, unsafe=self._description["unsafe_no_sandbox"], parent=self._scratch)
        return self._environment

    @contextlib.contextmanager
    def _journal_failures(self) -> Iterator[None]:
        try:
            yield
        except EnvironmentFault as fault:
            self._write_journal(fault={"code": fault.code, "message": str(fault), "line": fault.line})
            raise
        except SandboxUnavailable as error:
            self._write_journal(unconfined=str(error))
            raise
        except Exception as error:
            self._write_journal(dropped=f"{type(error).__name__}: {error}"[:500])
            raise

    def _write_journal(self, **entry: Any) -> None:
        if self._scratch:
            # Several processes append to the journal, so each entry is one unbuffered write.
            with (self._scratch / JOURNAL).open("ab", buffering=0) as file:
                file.write(json.dumps(entry).encode() + b"\n")
