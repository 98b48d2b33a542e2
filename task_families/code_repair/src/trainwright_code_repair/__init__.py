"""In the code_repair family, the model finds and fixes a bug that was planted in a small Python project.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable

from trainwright import Family, Item, Level, WorldFamily, four_levels, hookimpl
from trainwright_code_repair import world

_CONTEXT_TOKENS = {"tiny": 768, "small": 1280, "standard": 4096, "hard": 6144}
_MAX_STEPS = 200


def _make_levels() -> dict[str, Level]:
    levels = four_levels("Teach the model to fix a bug in a small Python project.", calls=(3, 5, 8, 12), max_tokens=32)
    return {
        name: level.with_limits(context_tokens=_CONTEXT_TOKENS[name], max_steps=_MAX_STEPS)
        for name, level in levels.items()
    }


class CodeRepair(WorldFamily):
    name = "code_repair"
    world = world
    levels = _make_levels()
    methods = ("sft", "grpo")
    system_prompt = "Fix the bug, then answer done."
    grading = (
        "1 if the project's final files pass every hidden test, else 0. The answer and tests.py do not count. "
        "`run_isolated(files, calls)`, which environment.py can import from `trainwright`, runs a model's code safely. "
        'Each call is ("module.function", arguments), and gives {"value": ...} or {"error": ...}.'
    )

    def content(self, item: Item) -> object:
        return {path: text for path, text in item["files"].items() if path != "tests.py"}


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(CodeRepair)
