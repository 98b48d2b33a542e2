"""What may change when a run is resumed, and when one starts from another's checkpoint."""

from collections.abc import Mapping
from typing import Any

from trainwright.errors import ConfigError
from trainwright.inputs.tables import Key, flatten
from trainwright.outer.trainer import OuterTrainer
from trainwright.settings.schema import Settings

_FREE_ON_RESUME = (("home",), ("agent",), ("provider",), ("budget",), ("outer", "steps"), ("outer", "wandb_project"))
"""Changing any other setting would make a run's steps incomparable."""


def check_resume(run: str, stored: Mapping[str, Any], settings: Settings, trainer: OuterTrainer) -> None:
    free = (*_FREE_ON_RESUME, *(("outer", key) for key in trainer.free_on_resume))
    changes = _changes(stored, settings, trainer)
    if fixed := [".".join(key) for key in changes if not any(key[: len(part)] == part for part in free)]:
        raise ConfigError(f"a resumed run cannot change {', '.join(fixed)}. {way_on(run, trainer)}")


def way_on(run: str, trainer: OuterTrainer) -> str:
    if trainer.fixed_on_warm_start is None:
        return "Start a new run for that"
    return f"Start a new run from its agent for that: trainwright train --warm-start {run}"


def check_warm_start(run: str, stored: Mapping[str, Any], settings: Settings, trainer: OuterTrainer) -> None:
    if trainer.fixed_on_warm_start is None:
        raise ConfigError(f"the outer trainer {trainer.name} cannot start from a checkpoint")
    changes = _changes(stored, settings, trainer)
    for name in ("type", *trainer.fixed_on_warm_start):
        if ("outer", name) in changes:
            raise ConfigError(f"a warm start from {run} needs its outer.{name}, which is {changes['outer', name]!r}")


def _changes(stored: Mapping[str, Any], settings: Settings, trainer: OuterTrainer) -> dict[Key, Any]:
    """The keys that differ, each with its earlier value."""

    def in_force(given: Settings) -> dict[Key, Any]:
        table = given.model_dump(mode="json")
        if given.outer.type == trainer.name:
            table["outer"] |= given.config_for(type(trainer), "outer").model_dump(mode="json")
        return dict(flatten(table))

    before, now = in_force(Settings(**stored)), in_force(settings)
    return {key: before.get(key) for key in sorted(before | now) if before.get(key) != now.get(key)}
