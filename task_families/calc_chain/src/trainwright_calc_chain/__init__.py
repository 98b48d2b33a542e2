"""In the calc_chain family, the model follows a chain of arithmetic operations with a calculator.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, Item, WorldFamily, four_levels, hookimpl
from trainwright_calc_chain import world


class CalcChain(WorldFamily):
    name = "calc_chain"
    world = world
    levels = four_levels(
        "Teach the model to apply a chain of operations in order, with a calculator.", calls=(2, 3, 6, 12)
    )
    system_prompt = "Use the calculator. Answer with only the number."
    grading = "1 if the answer is exactly the final number, else 0. Words or several numbers score 0."

    def example(self, level: str) -> Item:
        return {"prompt": "Start with 12. Add 30. Subtract 5.", "answer": "37", "expressions": ["12+30", "42-5"]}


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(CalcChain)
