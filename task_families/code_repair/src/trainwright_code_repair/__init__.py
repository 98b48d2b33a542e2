"""In the code_repair family, the model finds and fixes a bug that was planted in a small Python project.

world.py is copied into the starter job. Changing it, even a comment, changes what the agent sees and the keys of
stored jobs.
"""

from collections.abc import Callable, Mapping

from trainwright import Family, Item, Level, Task, WorldFamily, four_levels, hookimpl
from trainwright_code_repair import world

_CONTEXT_TOKENS = {"tiny": 768, "small": 1280, "standard": 4096, "hard": 6144}
_MAX_STEPS = 200
_SFT_STEPS = 32
_LORA_RANK = 32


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

    def reference(self, task: Task) -> Mapping[str, str]:
        """Train on the solver's transcripts if the task allows that. An untrained model seldom makes a right edit."""
        files = super().reference(task)
        if "sft" not in task.methods:
            return files
        learning_rate = 0.001 if task.models[0].dialect == "compact" else 0.0003
        settings = task.job_toml(steps=_SFT_STEPS, batch_size=16, learning_rate=learning_rate)
        base_model, _, stage = settings.partition("\n")
        rank = min(_LORA_RANK, task.limits.max_lora_rank)
        lora = f"[prime_rl.trainer.model.lora]\nrank = {rank}\nalpha = {rank}"
        return {**files, "job.toml": f'{base_model}\n\n{lora}\n\n[[stage]]\nmethod = "sft"\n{stage}'}


@hookimpl
def register_task_families(register: Callable[[type[Family]], None]) -> None:
    register(CodeRepair)
