"""A family: a generator of items, with the tools and the grader that evaluate a model on those items."""

import copy
import inspect
import random
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from trainwright import defaults
from trainwright.errors import InfrastructureFault
from trainwright.inputs.questions import read_questions
from trainwright.inputs.tables import Table
from trainwright.plugin import Plugin
from trainwright.rollout.loop import CallTool, Example, Rollout, Rules, Solution, ToolError, perform_call
from trainwright.rollout.messages import ToolCall
from trainwright.rollout.tools import Tool, as_reply, run_tool
from trainwright.sandbox.errors import SandboxUnavailable
from trainwright.tasks.task import GRPO, Limits, Model, Task

Item = dict[str, Any]
"""One question for the small model: a JSON object with a "prompt", and whatever the tools and the grader need."""
Split = Literal["dev", "hidden", "test"]
"""The agent may see dev items, hidden items give the reward, and test items are only for reported results."""


class Level(Table):
    """One difficulty of a family, with the default settings of its task."""

    description: str
    models: tuple[Model, ...] = Field(min_length=1)
    limits: Limits = Limits()
    eval_items: int = 128
    methods: tuple[str, ...] | None = None
    """The default of a task's `methods` at this level. With None, the family's `methods` apply."""

    def with_limits(self, **limits: Any) -> "Level":
        """Return a copy with these limits replaced."""
        return self.model_copy(update={"limits": self.limits.model_copy(update=limits)})


class Family(Plugin):
    """A kind of task. Raise `version` whenever the items, tools, prompt or grading change."""

    plugin_kind = "task_family"
    levels: ClassVar[Mapping[str, Level]]
    """The levels by name. The first is the default."""
    tools: Sequence[Callable[..., Any]]
    """Annotated functions, plain or asynchronous, which may take the item first. The model reads their docstrings."""
    system_prompt: str
    grading: str
    """The grading rule, in words for the agent."""
    held_out: ClassVar[bool] = False
    """Whether the family is reserved for scoring agents, so that no agent may be trained on it."""
    methods: ClassVar[tuple[str, ...]] = (GRPO,)
    """The default of a task's `methods`. Those that the configured trainer does not implement are left out."""
    environment: ClassVar[str] = defaults.ENVIRONMENT
    """The form of the starter and of the reference job. A task's environment type converts them from plain Python."""
    generator_modules: ClassVar[tuple[str, ...]] = ()
    """Any modules outside the family's package that make its items. A task's `libraries` may not include them."""
    plain_replies: bool = False
    """Whether the model's first reply is its answer, with no call format or worked example. It excludes `tools`."""
    choices: Sequence[str] = ()
    """If this is not empty, every answer in an evaluation is one of these texts."""
    has_official_test: bool = False
    """Whether the user gave the test split as a whole. `split` then returns all of it, whatever the count."""

    @abstractmethod
    def item(self, level: str, rng: random.Random) -> Item:
        """Return one item, which must depend only on the arguments."""

    @abstractmethod
    def grade(self, item: Item, rollout: Rollout) -> float:
        """Return a score from 0 to 1. The item includes any changes that the tools made to it."""

    @abstractmethod
    def solve(self, item: Item) -> Solution:
        """Return the calls that solve an item, and the answer."""

    @abstractmethod
    def starter(self, task: Task) -> Mapping[str, str]:
        """Return the files of a working job with mediocre settings."""

    @abstractmethod
    def reference(self, task: Task) -> Mapping[str, str]:
        """Return the files of a job that is known to be good."""

    def read_answer(self, reply: str) -> str | None:
        """Return the answer that a model's final reply gives, in the form in which a person should be shown it."""
        return reply

    def train_answers(self) -> Sequence[str] | None:
        """Return the right answer of each item that jobs are given to train on, or None if items are generated."""
        return None

    def content(self, item: Item) -> object:
        """Return the part of an item that identifies it. No two splits hold items with the same content."""
        return item

    def example(self, level: str) -> Item:
        """Return the item that the compact dialect shows as a worked example. No split holds this item."""
        return self.item(level, random.Random(0))

    @classmethod
    def settle(cls, written: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Complete the keys of a task file that lies in `folder`, before the level's defaults fill in the rest.

        The machine that runs a job has the task but none of the user's files, so put what it needs into `options`.
        """
        return written

    def split(self, name: Split, count: int) -> list[Item] | None:
        """Return the first `count` items of a split if the family has fixed items, or None to draw them from `item`."""
        return None

    def data(self) -> Mapping[str, str]:
        """Return the read-only files that every job gets, by path."""
        return {}

    def remark(self, task: Task) -> str | None:
        """Return a notice that a person should read before running the task, if there is one."""
        return None

    def questions(self, path: Path) -> Iterator[Item]:
        """Yield the items in a file that is given to `predict`."""
        return read_questions(path)


def describe_tools(family: Family) -> tuple[Tool, ...]:
    """Return the family's tools as a model is shown them."""
    return tuple(Tool.of(function) for function in family.tools)


def tool_caller(family: Family, item: Item) -> CallTool:
    """Return a function that runs the family's own tools on an item, which the tools may change."""
    functions = {function.__name__: function for function in family.tools}

    async def call_tool(name: str, arguments: dict[str, Any]) -> str:
        try:
            result = run_tool(functions[name], item, arguments)
            return as_reply(await result if inspect.isawaitable(result) else result)
        except InfrastructureFault:  # A model must not be marked wrong for a fault of the machine's.
            raise
        except SandboxUnavailable as error:
            raise InfrastructureFault(str(error)) from error
        except Exception as error:
            raise ToolError(str(error) or type(error).__name__) from error

    return call_tool


async def worked_example(family: Family, item: Item) -> Example:
    """Solve an item with the family's solver, and run the solver's calls through the real tools."""
    steps, answer = family.solve(copy.deepcopy(item))
    tools, call_tool = describe_tools(family), tool_caller(family, copy.deepcopy(item))
    calls = [await perform_call(ToolCall(name, arguments), 0, tools, call_tool) for name, arguments in steps]
    return Example(item["prompt"], tuple(calls), answer or "")


async def evaluation_rules(family: Family, task: Task, model: Model) -> Rules:
    """Return the rules under which a model is evaluated. Training uses them too, unless the job changes them."""
    tools, choices = describe_tools(family), tuple(family.choices)
    plain = family.plain_replies and not tools
    example = None if plain else await worked_example(family, family.example(task.level))
    if example and not (example.calls or example.answer):  # The family does not know how to solve its items.
        example = None
    return Rules(family.system_prompt, tools, model.dialect, task.limits.max_turns, example, plain, choices)
