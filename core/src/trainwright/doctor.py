"""Checks whether this machine and these settings can run an episode, without spending anything."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from trainwright.check import Check
from trainwright.config.schema import Settings
from trainwright.config.selection import build_selected, is_missing_default, selected_plugin
from trainwright.effective_settings import effective_settings
from trainwright.engine import Engine
from trainwright.errors import TrainwrightError
from trainwright.jobs.validation.validator import check_sandbox
from trainwright.registry import Registry
from trainwright.scheduler.provider import create_provider
from trainwright.store.home import Home

_LEAST_FREE_GB = 1.0

LoadSettings = Callable[[], Settings]


def run_checks(load_settings: LoadSettings, *, thorough: bool = False, unsafe_no_sandbox: bool = False) -> list[Check]:
    """Run every check. Each loads the settings itself, so that it can report a mistake in them.

    With `thorough`, the models, services and machines that the settings name are checked too.
    """
    results = []
    for name, check in _CHECKS.items():
        try:
            results.append(Check(name, True, check(load_settings)))
        except TrainwrightError as error:
            results.append(Check(name, False, str(error)))
    if thorough:
        try:
            further = asyncio.run(_diagnose(load_settings(), unsafe_no_sandbox))
        except (TrainwrightError, OSError) as error:
            further = [Check("run", False, str(error))]
        reported = {check.detail for check in results if not check.ok}
        results += [check for check in further if check.detail not in reported]
    return results


async def _diagnose(settings: Settings, unsafe_no_sandbox: bool) -> Sequence[Check]:
    # The checks need a home on the same disk as the user's own, which must not be created or changed.
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=_nearest_existing(settings.home)) as scratch:
        elsewhere = settings.model_copy(update={"home": Path(scratch)})
        async with Engine(elsewhere, unsafe_no_sandbox=unsafe_no_sandbox) as engine:
            return await engine.diagnose()


def _nearest_existing(path: Path) -> Path:
    path = path.expanduser().resolve()
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _check_plugins(load_settings: LoadSettings) -> str:
    return f"{len(Registry().entries())} loaded"


def _check_settings(load_settings: LoadSettings) -> str:
    settings, registry = load_settings(), Registry()
    table = effective_settings(settings, registry)
    if not selected_plugin("provider", settings, registry)[0].simulated:
        for name in ("inner", "evaluator"):
            selected_plugin(name, settings, registry)
    return ", ".join(f"{name} {table[name]['type']}" for name in ("provider", "inner", "evaluator", "outer"))


def _check_agent(load_settings: LoadSettings) -> str:
    engine = Engine(load_settings())
    task = engine.task()
    engine.policy(task, 0)
    return f"{engine.settings.agent.type}, on {task.name}"


def _check_provider(load_settings: LoadSettings) -> str:
    registry = Registry()
    plugin, config = selected_plugin("provider", load_settings(), registry)
    # A provider needs a home, and the user's own must not be created or changed.
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Home(Path(scratch))) as empty_home:
        create_provider(plugin, config, empty_home, registry).capacity()
    return f"{plugin.name} is configured"


def _check_outer_trainer(load_settings: LoadSettings) -> str:
    settings, registry = load_settings(), Registry()
    if is_missing_default("outer", settings, registry):
        return f"{settings.outer.type} is not installed; only `trainwright train` needs it"
    trainer = build_selected("outer", settings, registry)
    trainer.check()
    return f"{trainer.name} can start"


def _check_sandbox(load_settings: LoadSettings) -> str:
    return ", ".join(check_sandbox())


def _check_home(load_settings: LoadSettings) -> str:
    path = load_settings().home.expanduser().resolve()
    nearest_existing = _nearest_existing(path)
    free_gb = shutil.disk_usage(nearest_existing).free / 1e9
    if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK):
        raise TrainwrightError(f"{nearest_existing} is not a folder that can be written to: choose another with --home")
    if free_gb < _LEAST_FREE_GB:
        raise TrainwrightError(f"{nearest_existing} has only {free_gb:.1f} GB free: make room, or use --home")
    if not Home.exists(path):
        return f"{path} is not made yet; {free_gb:.0f} GB free"
    with contextlib.closing(Home(path)) as home:
        jobs = "".join(f"; {count} jobs {state}" for state, count in home.queue.counts().items())
        return f"{path}, format {home.format}; {free_gb:.0f} GB free{jobs}"


_CHECKS = {
    "plugins": _check_plugins,
    "settings": _check_settings,
    "agent": _check_agent,
    "provider": _check_provider,
    "outer": _check_outer_trainer,
    "sandbox": _check_sandbox,
    "home": _check_home,
}
