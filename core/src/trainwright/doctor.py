"""Checks whether this machine and these settings can run an episode, without spending anything."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainwright.engine import Engine
from trainwright.errors import TrainwrightError
from trainwright.fleet.provider import at_home
from trainwright.plugins.choosing import chosen, effective_settings
from trainwright.plugins.registry import Registry
from trainwright.portable.sandbox import Sandbox, SandboxUnavailable
from trainwright.settings.schema import Settings
from trainwright.store.home import DATABASE, Home

_LEAST_FREE_GB = 1.0


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def examine(load: Callable[[], Settings]) -> list[Check]:
    def plugins() -> str:
        return f"{len(Registry().entries())} loaded"

    def settings() -> str:
        table = effective_settings(load(), Registry())
        return ", ".join(f"{name} {table[name]['type']}" for name in ("provider", "inner", "evaluator", "outer"))

    def agent() -> str:
        engine = Engine(load())
        engine.policy(task := engine.task(), 0)
        return f"{engine.settings.agent.type}, on {task.name}"

    def provider() -> str:
        registry = Registry()
        # A provider needs a home, and the user's must not be made or changed.
        with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Home(Path(scratch))) as empty:
            made = at_home(*chosen("provider", load(), registry), empty, registry)
            made.capacity()
        return f"{made.name} is configured"

    def outer() -> str:
        plugin, config = chosen("outer", load(), Registry())
        plugin(config).check()
        return f"{plugin.name} can start"

    def sandbox() -> str:
        with contextlib.closing(Sandbox({})) as box:
            return ", ".join(box.layers)

    def home() -> str:
        path = load().home.expanduser().resolve()
        present = next(folder for folder in (path, *path.parents) if folder.exists())
        free = shutil.disk_usage(present).free / 1e9
        if not present.is_dir() or not os.access(present, os.W_OK):
            raise TrainwrightError(f"{present} is not a folder that can be written to")
        if free < _LEAST_FREE_GB:
            raise TrainwrightError(f"{present} has only {free:.1f} GB free")
        if not (path / DATABASE).exists():
            return f"{path} is not made yet; {free:.0f} GB free"
        with contextlib.closing(Home(path)) as opened:
            jobs = "".join(f"; {count} jobs {state}" for state, count in opened.queue.counts().items())
            return f"{path}, format {opened.format}; {free:.0f} GB free{jobs}"

    return [_check(part) for part in (plugins, settings, agent, provider, outer, sandbox, home)]


def _check(part: Callable[[], str]) -> Check:
    try:
        return Check(part.__name__, True, part())
    except (TrainwrightError, SandboxUnavailable) as error:
        return Check(part.__name__, False, str(error))
