"""In the persona_hops family, the model answers multi-hop questions about a directory of invented people.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, Item, WorldFamily, four_levels, hookimpl
from trainwright_persona_hops import world


class PersonaHops(WorldFamily):
    name = "persona_hops"
    world = world
    levels = four_levels(
        "Teach the model to follow a chain of relations through a directory of people.",
        calls=(2, 3, 5, 8),
        supervised=("small",),  # A short GRPO job gains under 0.1 at this level.
    )
    system_prompt = "Use the directory. Answer with only one word."

    def content(self, item: Item) -> object:
        return item["prompt"]


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(PersonaHops)
