"""Decides which settings may change when a run is resumed, or is started from another run's checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwright.config.schema import Settings
from trainwright.config.selection import build_selected
from trainwright.errors import ConfigError
from trainwright.inputs.tables import Key, flatten
from trainwright.outer.traits import OuterTrainerTraits
from trainwright.registry import Registry

_FREE_ON_RESUME = (("home",), ("agent",), ("provider",), ("budget",), ("outer", "steps"), ("outer", "wandb_project"))
"""A change to any other setting would keep a run's steps from being comparable."""


def check_resume(run: str, stored: Mapping[str, Any], settings: Settings, trainer: OuterTrainerTraits) -> None:
    """Raise ConfigError if the settings differ from a run's stored settings in a key that may not change."""
    free_keys = (*_FREE_ON_RESUME, *(("outer", key) for key in trainer.free_on_resume))
    forbidden = [
        ".".join(key)
        for key in _changes(stored, settings, trainer)
        if not any(key[: len(free)] == free for free in free_keys)
    ]
    if forbidden:
        raise ConfigError(f"a resumed run cannot change {', '.join(forbidden)}. {new_run_advice(run, trainer)}")


def new_run_advice(run: str, trainer: OuterTrainerTraits) -> str:
    """Return what to do instead of resuming a run with other settings."""
    if trainer.fixed_on_warm_start is None:
        return "Start a new run for that"
    return f"Start a new run from its agent for that: trainwright train --warm-start {run}"


def check_warm_start(run: str, stored: Mapping[str, Any], settings: Settings, trainer: OuterTrainerTraits) -> None:
    """Raise ConfigError if a run with these settings cannot start from a checkpoint of the stored run."""
    if trainer.fixed_on_warm_start is None:
        raise ConfigError(f"the outer trainer {trainer.name} cannot start from a checkpoint")
    changes = _changes(stored, settings, trainer)
    for name in ("type", *trainer.fixed_on_warm_start):
        if ("outer", name) in changes:
            raise ConfigError(f"a warm start from {run} needs its outer.{name}, which is {changes['outer', name]!r}")


def rebuild_trainer(stored: Mapping[str, Any], settings: Settings, registry: Registry) -> Any:
    """Rebuild the outer trainer from a run's stored settings. Keys in `free_on_resume` come from `settings`."""
    table = dict(stored["outer"])
    if settings.outer.type == table["type"]:
        free_keys = registry.get("outer_trainer", table["type"]).free_on_resume
        table |= settings.outer.model_dump(include=set(free_keys))
    return build_selected("outer", Settings.model_validate({"outer": table}), registry)


def _changes(stored: Mapping[str, Any], settings: Settings, trainer: OuterTrainerTraits) -> dict[Key, Any]:
    """Return the keys whose values differ, each with its stored value."""

    def all_values(given: Settings) -> dict[Key, Any]:
        table = given.model_dump(mode="json")
        if given.outer.type == trainer.name:
            table["outer"] |= given.config_for(type(trainer), "outer").model_dump(mode="json")
        # A task file is the same file whether its path is relative or absolute.
        table["task"] = Path(table["task"]).resolve()
        for name in ("tasks", "held_out"):
            table["outer"][name] = [Path(spec).resolve() for spec in table["outer"][name]]
        return dict(flatten(table))

    before, now = all_values(Settings(**stored)), all_values(settings)
    return {key: before.get(key) for key in sorted(before | now) if before.get(key) != now.get(key)}
