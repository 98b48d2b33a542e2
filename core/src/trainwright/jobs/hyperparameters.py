"""A job that is described by five values, which is all that a very small agent or a grid search chooses."""

import itertools
import tomllib
from collections.abc import Iterator
from typing import Any

import tomlkit
from pydantic import Field

from trainwright.config.schema import STAGES_PATTERN, GridSettings
from trainwright.inputs.tables import Table
from trainwright.jobs.job import JOB_FILE
from trainwright.tasks.family import Family
from trainwright.tasks.task import GRPO, Task

_GROUP_SIZE = 8
_RATE_OF_LATER_STAGES = 0.1
"""A later stage refines what the first has taught, and would undo it at the same learning rate."""


class Hyperparameters(Table):
    """The settings that turn a family's starter into a job. The same values can be applied to any task."""

    stages: str = Field(pattern=STAGES_PATTERN)
    """The methods in order, joined by a plus sign, as in `sft+grpo`. The stages share the steps equally."""
    steps_percent: int = Field(ge=1, le=100)
    """The job's steps, as a percentage of the most that the task allows."""
    learning_rate: float = Field(gt=0)
    """The learning rate of the first stage. Later stages use a tenth of it."""
    rank: int = Field(ge=1)
    """The rank of the LoRA adapter."""
    rubric_weight: float = Field(ge=0)
    """The weight of partial credit in a `grpo` stage, which is every rubric function except the first."""

    @property
    def methods(self) -> list[str]:
        """The method of each stage."""
        return self.stages.split("+")

    def fits(self, task: Task) -> bool:
        """Return whether a task allows these methods, this learning rate and this rank."""
        is_within_limits = (
            self.learning_rate <= task.limits.max_learning_rate and self.rank <= task.limits.max_lora_rank
        )
        return is_within_limits and set(self.methods) <= set(task.methods)

    def job_files(self, family: Family, task: Task) -> dict[str, str]:
        """Return the files of the family's starter, with a job.toml that has these values.

        A `grpo` stage has the largest batch that the task allows, and an `sft` stage sees as many items in a step.
        """
        starter = family.starter(task)
        settings: dict[str, Any] = {"base_model": task.models[0].name}
        if GRPO in self.methods:
            partial_credit = list(tomllib.loads(starter[JOB_FILE]).get("rubric", {}))[1:]
            # A reply that must be one of a list of labels is always well formed, so it cannot earn partial credit.
            settings["rubric"] = dict.fromkeys(partial_credit, 0.0 if family.choices else self.rubric_weight)
        settings["prime_rl"] = {"trainer": {"model": {"lora": {"rank": self.rank}}}}
        settings["stage"] = list(self._stage_tables(task))
        return {**starter, JOB_FILE: tomlkit.dumps(settings)}

    def _stage_tables(self, task: Task) -> Iterator[dict[str, Any]]:
        group_size = min(_GROUP_SIZE, task.limits.max_batch_size)
        items = task.limits.max_batch_size // group_size
        steps = max(1, most_steps(task) * self.steps_percent // 100 // len(self.methods))
        for index, method in enumerate(self.methods):
            rate = self.learning_rate * _RATE_OF_LATER_STAGES if index else self.learning_rate
            batch = {"batch_size": items * group_size, "group_size": group_size} if method == GRPO else {}
            yield {
                "method": method,
                "steps": steps,
                "learning_rate": float(f"{rate:.6g}"),
                "batch_size": items,
                **batch,
            }

    def __str__(self) -> str:
        text = f"{self.stages}, {self.steps_percent}% of the steps, rate {self.learning_rate:g}, rank {self.rank}"
        return f"{text}, partial credit {self.rubric_weight:g}" if GRPO in self.methods else text


def most_steps(task: Task) -> int:
    """Return how many steps of the largest batch a task's limits and its compute budget allow."""
    limits = task.limits
    return min(limits.max_steps, task.token_budget // limits.most_tokens(1, limits.max_batch_size))


def grid_points(grid: GridSettings) -> list[Hyperparameters]:
    """Return every combination of the grid's values."""
    axes = (grid.stages, grid.steps_percents, grid.learning_rates, grid.ranks, grid.rubric_weights)
    names = list(Hyperparameters.model_fields)
    points = (dict(zip(names, values, strict=True)) for values in itertools.product(*axes))
    return [Hyperparameters.model_validate(point) for point in points]
