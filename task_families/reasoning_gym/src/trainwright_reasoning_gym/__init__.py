"""Offers each of reasoning-gym's generators as a family named `reasoning_gym/NAME`, graded by its own scorer."""

from collections.abc import Callable

from trainwright import Family, hookimpl
from trainwright_reasoning_gym.family import GymFamily
from trainwright_reasoning_gym.generators import OFFERED

__all__ = ["FAMILIES", "OFFERED", "GymFamily"]

FAMILIES: dict[str, type[GymFamily]] = {
    name: type(name, (GymFamily,), {"name": f"reasoning_gym/{name}", "generator": name}) for name in OFFERED
}
"""One family class for each generator, by the generator's name."""


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    for family in FAMILIES.values():
        register(family)
