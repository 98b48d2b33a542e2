"""In the triage family, the model uses alerts, logs and a dependency graph to find an incident's root cause.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, Item, WorldFamily, four_levels, hookimpl
from trainwright_triage import world


class Triage(WorldFamily):
    name = "triage"
    world = world
    levels = four_levels(
        "Teach the model to trace an incident through failing services to its root cause.", calls=(3, 4, 8, 12)
    )
    system_prompt = "Trace the failure. Answer with only the service."
    held_out = True

    def content(self, item: Item) -> object:
        return item["prompt"]


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(Triage)
