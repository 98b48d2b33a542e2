"""The short way to write a family: one module of functions, whose source also becomes the starter job's code."""

import inspect
import random
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any

import tomlkit

from trainwright.rollout.loop import Rollout, Solution
from trainwright.rollout.tools import takes_item
from trainwright.tasks.family import Family, Item, Level
from trainwright.tasks.task import GRPO, SFT, Limits, Model, Task

_SMOL = tuple(Model(name=f"HuggingFaceTB/SmolLM2-{size}-Instruct", dialect="compact") for size in ("135M", "360M"))
_QWEN = tuple(Model(name=f"Qwen/Qwen3-{size}", dialect="native") for size in ("0.6B", "1.7B"))
_SFT_LORA_RANK = 32

_MAKE_TASK = """
def make_task(rng):
    return make_item({level!r}, rng)
"""
_PROGRESS = '''
def progress(task, rollout):
    """The share of the solver's tool results that the model also got. Calls beyond the solver's lower it."""
    if rollout.answer is None:  # Or a small model learns to call tools for ever.
        return 0.0
    tools = {tool.__name__: tool for tool in TOOLS}
    wanted = [str(tools[name](task, **arguments)) for name, arguments in solve(task)[0]]
    results = [call.result for call in rollout.calls]
    return sum(result in results for result in wanted) / max(1, len(wanted), len(results))
'''
_ASYNC_PROGRESS = (
    _PROGRESS.replace("def progress", "async def progress").replace(
        "str(tools[name](task, **arguments))", "str(await _finished(tools[name](task, **arguments)))"
    )
    + """

async def _finished(result):
    return await result if hasattr(result, "__await__") else result
"""
)


# This function's source is copied into environment.py, where the two types do not exist, so they are in quotes. Any
# change to its text changes the hash of every starter and reference job.
def correct(task: "Item", rollout: "Rollout") -> float:
    """Case, spacing and a full stop are forgiven. Anything more than the answer is not."""
    given = " ".join((rollout.answer or "").split()).removesuffix(".").casefold()
    return float(given == " ".join(str(task["answer"]).split()).removesuffix(".").casefold())


# This is read at import, because its lines would be wrong if the package were upgraded while a long run goes on.
_CORRECT = "\n" + inspect.getsource(correct)


def four_levels(
    description: str, calls: Sequence[int], max_tokens: int = 20, *, supervised: Collection[str] = ()
) -> dict[str, Level]:
    """Return the usual levels: tiny and small for a CPU, and standard and hard for a GPU.

    `calls` gives the most calls that the solver makes at each level. A model gets one more turn than the solver needs.
    `max_tokens` limits a reply at the two CPU levels, whose models use the compact dialect. The levels named in
    `supervised` also allow `sft`, which helps where a model is too weak to find a right answer by trying.
    """
    cpu = {"max_batch_size": 64, "max_tokens": max_tokens}
    gpu = {"context_tokens": 4096, "gpu_memory_gb": 24}
    shapes: dict[str, tuple[tuple[Model, ...], int, dict[str, Any]]] = {
        "tiny": (_SMOL[:1], 128, {**cpu, "max_steps": 32, "context_tokens": 512, "train_seconds": 900}),
        "small": (_SMOL, 128, {**cpu, "max_steps": 48, "context_tokens": 768}),
        "standard": (_QWEN, 256, gpu),
        "hard": (_QWEN, 256, {**gpu, "train_seconds": 3600}),
    }
    levels = {}
    for name, most_calls in zip(shapes, calls, strict=True):
        models, eval_items, other_limits = shapes[name]
        limits = Limits(max_turns=most_calls + 2, **other_limits)
        methods = (SFT, GRPO) if name in supervised else None
        levels[name] = Level(
            description=description, models=models, eval_items=eval_items, limits=limits, methods=methods
        )
    return levels


class WorldFamily(Family):
    """A family whose `world` module imports only the standard library and `run_isolated`, and defines:

    - `make_item(level, rng)`, `solve(task)` and the list `TOOLS`;
    - optionally `correct(task, rollout)`, the grader, which by default compares with `task["answer"]`;
    - optionally `progress(task, rollout)`, partial credit for training.

    The module's source is the environment.py of the starter and of the reference job. The reference job trains on the
    solver's transcripts if the family or the level allows `sft` by default, and otherwise uses GRPO.
    """

    world: ModuleType
    grading = "1 if the answer is exactly right, whatever its case and spacing. Words or several answers score 0."

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "world"):
            cls.tools = tuple(cls.world.TOOLS)

    def item(self, level: str, rng: random.Random) -> Item:
        item: Item = self.world.make_item(level, rng)
        return item

    def grade(self, item: Item, rollout: Rollout) -> float:
        return float(getattr(self.world, "correct", correct)(item, rollout))

    def solve(self, item: Item) -> Solution:
        solution: Solution = self.world.solve(item)
        return solution

    def starter(self, task: Task) -> Mapping[str, str]:
        if SFT in task.methods and GRPO not in task.methods:
            return self._sft_job(task, steps=8, learning_rate=0.00001)
        return self._grpo_job(task, steps=8, learning_rate=0.00001, progress_weight=0.0)

    def reference(self, task: Task) -> Mapping[str, str]:
        is_small = task.models[0].dialect == "compact"
        prefers_sft = SFT in (self.levels[task.level].methods or self.methods)
        if SFT in task.methods and (prefers_sft or GRPO not in task.methods):
            return self._sft_job(task, steps=32, learning_rate=0.001 if is_small else 0.0003)
        if is_small:
            return self._grpo_job(task, steps=12, learning_rate=0.0003, progress_weight=0.5)
        return self._grpo_job(task, steps=40, learning_rate=0.0001, progress_weight=0.5)

    def _grpo_job(self, task: Task, steps: int, learning_rate: float, progress_weight: float) -> dict[str, str]:
        rubric = {"correct": 1.0, "progress": progress_weight}
        settings = task.job_toml(
            steps=steps, batch_size=32, group_size=8, learning_rate=learning_rate, temperature=1.0, rubric=rubric
        )
        return {"environment.py": self._environment_source(task), "job.toml": settings}

    def _sft_job(self, task: Task, steps: int, learning_rate: float) -> dict[str, str]:
        stage = tomlkit.parse(task.job_toml(steps=steps, batch_size=16, learning_rate=learning_rate)).unwrap()
        rank = min(_SFT_LORA_RANK, task.limits.max_lora_rank)
        settings = {
            "base_model": stage.pop("base_model"),
            "prime_rl": {"trainer": {"model": {"lora": {"rank": rank, "alpha": rank}}}},
            "stage": [{"method": SFT, **stage}],
        }
        return {"environment.py": self._environment_source(task), "job.toml": tomlkit.dumps(settings)}

    def _environment_source(self, task: Task) -> str:
        has_async_tools = any(map(inspect.iscoroutinefunction, self.tools))
        progress = _ASYNC_PROGRESS if has_async_tools else _PROGRESS
        if without_item := [tool.__name__ for tool in self.tools if not takes_item(tool)]:
            progress = progress.replace("(task, **", f"(*([] if name in {without_item} else [task]), **")
        defaults = {"correct": _CORRECT, "progress": progress}
        parts = [inspect.getsource(self.world), _MAKE_TASK.format(level=task.level)]
        parts += [source for name, source in defaults.items() if not hasattr(self.world, name)]
        return "\n".join([*parts, "\nRUBRIC = [correct, progress]\n"])
