"""The facts about a task that an engineer would look at before choosing hyperparameters.

Trained agents have learnt this text, so change it with care. It leaves out the task's name and rounds its figures,
because a small agent would otherwise remember each task and learn nothing that holds for a new one.
"""

import random
import statistics
from collections.abc import Sequence

from trainwright.jobs.hyperparameters import most_steps
from trainwright.records.episode import Baseline
from trainwright.tasks.family import Family, worked_example
from trainwright.tasks.task import SFT, Task

_SAMPLED_ITEMS = 8


async def describe_facts(family: Family, task: Task, baselines: Sequence[Baseline]) -> str:
    """Return the prompt of an agent that chooses hyperparameters. The first of `baselines` is the model to train."""
    answers = family.train_answers()
    facts = {
        "Model": task.models[0].name.rpartition("/")[2],
        "Untrained score": f"{baselines[0].mean:.1f}",
        "Rows": "unlimited" if answers is None else _rounded(len(answers)),
        "Reply characters": _rounded(await _mean_reply_characters(family, task)),
        "Labels": len(family.choices) or "none",
        "Most steps": most_steps(task),
        "Methods": ", ".join(task.methods),
        "Wrong demonstrations": f"{task.demonstration_noise:.0%}" if SFT in task.methods else "none",
    }
    return "\n".join(f"{name}: {value}" for name, value in facts.items())


async def _mean_reply_characters(family: Family, task: Task) -> float:
    """Return how much a model has to write for one item, including its tool calls."""
    lengths = []
    for seed in range(_SAMPLED_ITEMS):
        example = await worked_example(family, family.item(task.level, random.Random(seed)))
        calls = [text for call in example.calls for text in (call.name, *map(str, call.arguments.values()))]
        lengths.append(sum(map(len, [*calls, example.answer])))
    return statistics.fmean(lengths)


def _rounded(value: float) -> int:
    """Round to one significant digit."""
    return round(float(f"{value:.1g}"))
