"""The [options] table of a task whose family is `verifiers`."""

from typing import Any

from pydantic import Field

from trainwright import Item, Parameter, Table


class TasksetTool(Table):
    """A tool as the model is shown it."""

    name: str
    description: str
    parameters: tuple[Parameter, ...]


class TasksetInfo(Table):
    """What another machine needs to know about the taskset. It travels with the task, because the taskset does not."""

    files: dict[str, str]
    """The environment that holds the taskset's tools and rewards. It has none of the tasks."""
    libraries: tuple[str, ...]
    """The libraries that this environment needs in addition to verifiers."""
    tasks_hash: str
    example: Item
    """The first train item."""
    tools: tuple[TasksetTool, ...]
    rewards: tuple[str, ...]
    reward_range: tuple[float, float]
    answer_field: str | None
    has_solve: bool
    notes: tuple[str, ...] = ()
    """Sentences that tell the user what was inferred."""


class TasksetOptions(Table):
    """All options of the `verifiers` family."""

    taskset: str = Field(min_length=1)
    """The id of an installed taskset, or the path of a package's folder or of a .py file.

    A path starts at the task file's folder.
    """
    config: dict[str, Any] = {}
    """The taskset's own config."""
    max_tasks: int = Field(default=10_000, ge=8, le=1_000_000)
    """How many tasks are read from the start of the taskset."""
    answer: str | None = None
    """The field of a task's data that is a right reply.

    By default, it is `answer`, if the rewards prefer that field to an empty reply. Validation and `sft` use it.
    """
    reward_range: tuple[float, float] | None = None
    """The two rewards that count as scores of 0 and 1.

    By default, they are 0 and 1, or 0 and the sum of the rewards' weights if that is larger. A reward outside the range
    stops the evaluation with an error.
    """
    found: TasksetInfo | None = None
    """`VerifiersFamily.settle` fills this in when the task is loaded."""
