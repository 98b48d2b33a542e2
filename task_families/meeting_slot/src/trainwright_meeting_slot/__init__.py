"""In the meeting_slot family, the model reads several calendars to find the one time when everyone is free.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, Item, WorldFamily, four_levels, hookimpl
from trainwright_meeting_slot import world


class MeetingSlot(WorldFamily):
    name = "meeting_slot"
    world = world
    levels = four_levels(
        "Teach the model to find the one time at which everyone is free, from their calendars.",
        calls=(2, 3, 4, 6),
        supervised=("tiny", "small"),  # With GRPO alone, SmolLM2-135M learns only to guess from one calendar.
    )
    system_prompt = "Check each calendar. Answer with only the time."

    def content(self, item: Item) -> object:
        return item["prompt"]


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(MeetingSlot)
