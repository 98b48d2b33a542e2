"""Runs a taskset's tools and rewards for the evaluation. They handle a model's text, so they run in the sandbox."""

import atexit
import contextlib
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from trainwright import (
    Environment,
    EnvironmentFault,
    Guest,
    InfrastructureFault,
    Item,
    Rollout,
    RolloutState,
    Solution,
    ToolError,
    digest,
)

_HISTORY = "_history"
"""The key under which a rollout's copy of its item holds its number and its calls."""


class SandboxedTaskset:
    """One sandbox that serves many rollouts. If a rollout ends it, the others' calls are replayed in a new one."""

    def __init__(self, guest: Guest, files: Mapping[str, str]) -> None:
        self._open = functools.partial(guest.open, files)
        self._environment: Environment | None = None
        self._states: dict[int, RolloutState] = {}
        self._numbers = itertools.count()

    async def call_tool(self, item: Item, name: str, arguments: dict[str, Any]) -> str:
        """Run a tool in the rollout that owns this copy of an item. Raises ToolError if the call fails."""
        state = await self._state_of(item)
        try:
            reply = await state.call_tool(name, arguments)
        except ToolError:
            item[_HISTORY]["calls"].append([name, arguments])
            raise
        except EnvironmentFault as fault:  # The model's arguments made the tool hang or use up its memory.
            self.close()
            raise ToolError(str(fault)) from None
        item[_HISTORY]["calls"].append([name, arguments])
        return reply

    async def reward(self, item: Item, rollout: Rollout) -> float:
        """Return verifiers' reward for a rollout. Raises InfrastructureFault if any part of it cannot be computed."""
        state = await self._state_of(item)
        del self._states[item[_HISTORY]["number"]]
        try:
            return sum((await state.score(rollout)).values())
        except EnvironmentFault as fault:
            self.close()
            raise InfrastructureFault(f"the taskset's rewards failed: {fault}") from None

    def close(self) -> None:
        """End the sandbox. The next call starts another."""
        if self._environment:
            self._environment.close()
        self._environment = None
        self._states.clear()

    async def _state_of(self, item: Item) -> RolloutState:
        history = item.setdefault(_HISTORY, {"number": next(self._numbers), "calls": []})
        if history["number"] in self._states:
            return self._states[history["number"]]
        try:
            self._environment = self._environment or self._open()
            state = await self._environment.start_rollout({"data": item["data"]})
            for name, arguments in history["calls"]:
                with contextlib.suppress(ToolError):
                    await state.call_tool(name, arguments)
        except EnvironmentFault as fault:
            self.close()
            raise InfrastructureFault(f"the taskset failed in the sandbox: {fault}") from None
        self._states[history["number"]] = state
        return state

    async def solve(self, item: Item) -> Solution:
        """Return the solution that the task's own `solve` method gives."""
        try:
            self._environment = self._environment or self._open()
            return await self._environment.solve(item)
        except EnvironmentFault as fault:
            self.close()
            raise InfrastructureFault(f"the taskset's solve failed: {fault}") from None


_open_tasksets: dict[str, SandboxedTaskset] = {}


def sandboxed_taskset(guest: Guest, files: Mapping[str, str]) -> SandboxedTaskset:
    """Return this process's sandbox for a taskset. A family is created many times, and all of them share it."""
    key = digest(guest.libraries, dict(files))
    if key not in _open_tasksets:
        _open_tasksets[key] = SandboxedTaskset(guest, files)
        atexit.register(_open_tasksets[key].close)
    return _open_tasksets[key]
