"""In the unit_ladder family, the model converts between invented units by looking up their rates.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, Item, WorldFamily, four_levels, hookimpl
from trainwright_unit_ladder import world


class UnitLadder(WorldFamily):
    name = "unit_ladder"
    world = world
    levels = four_levels(
        "Teach the model to convert between invented units by looking up their rates.", calls=(2, 4, 8, 12)
    )
    system_prompt = "Use the tools. Answer with only the number."

    def content(self, item: Item) -> object:
        return item["prompt"]


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(UnitLadder)
