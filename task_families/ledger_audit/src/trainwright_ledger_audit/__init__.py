"""In the ledger_audit family, the model queries transactions to find a balance, or an error in a statement.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, Item, WorldFamily, four_levels, hookimpl
from trainwright_ledger_audit import world


class LedgerAudit(WorldFamily):
    name = "ledger_audit"
    world = world
    levels = four_levels(
        "Teach the model to find a balance, or a statement's error, from a ledger's transactions.",
        calls=(2, 3, 4, 6),
        max_tokens=32,
        supervised=("small",),  # SmolLM2-135M almost never gets this level right by trying, so GRPO gains nothing.
    )
    system_prompt = "Use the tools. Answer with only the number."

    def content(self, item: Item) -> object:
        return item["prompt"]


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(LedgerAudit)
