"""A family: a generator of items, with the tools and the grader that evaluate a model on them."""

import copy
import functools
import random
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from trainwright.inputs.questions import read_questions
from trainwright.inputs.tables import Table
from trainwright.plugin import Plugin
from trainwright.portable.rollout import Example, Invoke, Rollout, Rules, Solution, ToolError, perform
from trainwright.portable.tools import Tool, as_reply
from trainwright.portable.turns import ToolCall
from trainwright.tasks.task import Limits, Model, Task

Item = dict[str, Any]
"""A JSON-able dict with a "prompt", and whatever the tools and the grader need."""
Split = Literal["dev", "hidden", "test"]


class Level(Table):
    """A difficulty of a family, and the defaults of its task."""

    description: str
    models: tuple[Model, ...] = Field(min_length=1)
    limits: Limits = Limits()
    eval_items: int = 128


class Family(Plugin):
    """Raise `version` whenever the items, tools, prompt or grading change."""

    levels: ClassVar[Mapping[str, Level]]
    """By name. The first is the default."""
    tools: Sequence[Callable[..., Any]]
    """Annotated functions of (task, ...), whose docstrings the model reads."""
    system_prompt: str
    grading: str
    """The grading rule, in words for the agent."""
    held_out: ClassVar[bool] = False

    @abstractmethod
    def item(self, level: str, rng: random.Random) -> Item:
        """One item, which depends on nothing but the arguments."""

    @abstractmethod
    def grade(self, item: Item, rollout: Rollout) -> float:
        """A score from 0 to 1. The item is as the tools left it."""

    @abstractmethod
    def solve(self, item: Item) -> Solution:
        """The calls that solve an item, and the answer."""

    @abstractmethod
    def starter(self, task: Task) -> Mapping[str, str]:
        """The files of a working job with mediocre settings."""

    @abstractmethod
    def reference(self, task: Task) -> Mapping[str, str]:
        """The files of a job that is known to be good."""

    def content(self, item: Item) -> object:
        """What makes two items the same. No two splits share it."""
        return item

    def example(self, level: str) -> Item:
        """The item that the compact dialect shows solved. It is in no split."""
        return self.item(level, random.Random(0))

    @classmethod
    def settle(cls, written: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Complete the keys of a task file in `folder`, before the level fills in the rest.

        A job's machine has the task and none of the user's files, so what it needs of them goes into `options`.
        """
        return written

    def split(self, name: Split, count: int) -> list[Item] | None:
        """For a family with a fixed stock of items: the first of a split. None has them drawn from `item`."""
        return None

    def data(self) -> Mapping[str, str]:
        """Read-only files that every job gets, by path."""
        return {}

    def remark(self, task: Task) -> str | None:
        """What a person should know before running the task."""
        return None

    def questions(self, path: Path) -> Iterator[Item]:
        """The items in a file that is given to `predict`."""
        return read_questions(path)


def interface(family: Family) -> tuple[Tool, ...]:
    return tuple(Tool.of(function) for function in family.tools)


def invoker(family: Family, item: Item) -> Invoke:
    """Runs the family's own tools on an item, which they may change."""
    functions = {function.__name__: functools.partial(function, item) for function in family.tools}

    def invoke(name: str, arguments: dict[str, Any]) -> str:
        try:
            return as_reply(functions[name](**arguments))
        except Exception as error:
            raise ToolError(str(error) or type(error).__name__) from error

    return invoke


def solved(family: Family, item: Item) -> Example:
    """The solver's whole transcript."""
    steps, answer = family.solve(copy.deepcopy(item))
    invoke, tools = invoker(family, copy.deepcopy(item)), interface(family)
    calls = [call for name, arguments in steps for call in perform([ToolCall(name, arguments)], tools, invoke)]
    return Example(item["prompt"], tuple(calls), answer or "")


def rules_for(family: Family, task: Task, model: Model) -> Rules:
    """How this model is evaluated, and trained unless the job says otherwise."""
    example = solved(family, family.example(task.level))
    return Rules(family.system_prompt, interface(family), model.dialect, task.limits.max_turns, example)
