"""What the checks of an environment need to know about the task's family.

The checks run in a thread, and a family's code need not be thread-safe, so its code is run beforehand, here.
"""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainwright.rollout.loop import Call, Rules
from trainwright.tasks.family import Family, evaluation_rules, worked_example
from trainwright.tasks.task import Model, Task

_SAMPLED_ITEMS = 3


@dataclass(frozen=True)
class FamilySamples:
    """The evaluation's rules, and some of the calls that the family's solver makes."""

    rules: Rules
    example_calls: Sequence[tuple[str, Mapping[str, Any]]]
    """The calls that solve the family's worked example."""
    stateless_calls: Sequence[Call]
    """Sampled calls whose result does not depend on the item, so that they must work in any environment."""
    tools_read_the_item: bool


async def sample_family(family: Family, task: Task, model: Model) -> FamilySamples:
    """Solve a few items. They come from public seeds, so nothing about a split is revealed."""
    functions = {function.__name__: function for function in family.tools}
    calls: list[Call] = []
    for seed in range(_SAMPLED_ITEMS):
        calls += (await worked_example(family, family.item(task.level, random.Random(seed)))).calls
    stateless = [call for call in calls if await _works_without_an_item(functions.get(call.name), call)]
    return FamilySamples(
        rules=await evaluation_rules(family, task, model),
        example_calls=family.solve(family.example(task.level))[0],
        stateless_calls=stateless,
        tools_read_the_item=len(stateless) < len(calls),
    )


async def _works_without_an_item(function: Callable[..., Any] | None, call: Call) -> bool:
    if function is None:
        return False
    try:
        result = function(None, **call.arguments)
        if inspect.isawaitable(result):
            await result
    except Exception:
        return False
    return True
