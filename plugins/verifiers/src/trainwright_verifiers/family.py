"""The family `verifiers`, whose items, tools and rewards come from a verifiers taskset."""

import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainwright import (
    ConfigError,
    Family,
    Guest,
    InfrastructureFault,
    Item,
    Rollout,
    Solution,
    Table,
    Task,
    four_levels,
    wait_for,
)
from trainwright_verifiers.config import TasksetOptions, TasksetTool
from trainwright_verifiers.environment_type import VerifiersEnvironment
from trainwright_verifiers.inspection import ENVIRONMENT_FILE, inspect_taskset, train_file, with_answer
from trainwright_verifiers.scoring import SandboxedTaskset, sandboxed_taskset
from trainwright_verifiers.splits import content_of, divide, hash_of_splits, read_taskset

_DEFAULT_EVAL_ITEMS = 128
_ROUNDING = 1e-9
_USUAL_LEVELS = four_levels("Teach the model to earn this taskset's rewards.", calls=(6, 6, 6, 6))


class VerifiersFamily(Family):
    """A family that is made from a verifiers taskset. Load its task with `Engine.task`, which reads the taskset."""

    name = "verifiers"
    Config = TasksetOptions
    config: TasksetOptions
    levels = {  # A level chooses the models, and the taskset sets the difficulty.
        "tiny": _USUAL_LEVELS["tiny"].with_limits(max_tokens=128, context_tokens=2048),
        "small": _USUAL_LEVELS["small"].with_limits(max_tokens=128, context_tokens=2048),
        "standard": _USUAL_LEVELS["standard"].with_limits(max_tokens=1024, context_tokens=8192),
    }
    environment = VerifiersEnvironment.name
    plain_replies = True

    def __init__(self, config: Table | None = None) -> None:
        super().__init__(config)
        if self.config.found is None:
            raise ConfigError("a taskset is read from a task file: load that file with Engine.task")
        self._info = self.config.found
        self.tools = [self._tool_function(tool) for tool in self._info.tools]
        opening = self._info.example.get("earlier_messages", ())
        self.system_prompt = next((message["content"] for message in opening if message["role"] == "system"), "")
        self.grading = f"From 0 to 1, by the taskset's rewards: {', '.join(self._info.rewards)}."

    @classmethod
    def settle(cls, written: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Read the taskset, and complete the task's label, methods, `eval_items` and options from it."""
        if written.get("environment", cls.environment) != cls.environment:
            raise ConfigError("environment: a job reuses the taskset's tools, so it must be written for verifiers")
        location = _locate(written["options"]["taskset"], folder)
        options = TasksetOptions(**written["options"] | {"taskset": location, "found": None})
        taskset = read_taskset(options)
        splits = divide(taskset)
        most_items = len(splits["hidden"])
        if written.get("eval_items", 0) > most_items:
            raise ConfigError(f"eval_items: this taskset allows at most {most_items}: lower it, or add tasks")
        info = inspect_taskset(taskset, splits, options, _guest(tuple(written.get("libraries", ()))))
        can_demonstrate = info.has_solve or (info.answer_field and not info.tools)
        if "sft" in written.get("methods", ()) and not can_demonstrate:
            raise ConfigError("methods: sft needs a task with a solve method, or without tools and with a known answer")
        completed = options.model_copy(update={"found": info}).model_dump(mode="json", exclude_defaults=True)
        defaults = {"label": taskset.module, "eval_items": min(_DEFAULT_EVAL_ITEMS, most_items)}
        return {**defaults, **written, "environment": cls.environment, "options": completed}

    def identity(self) -> dict[str, Any]:
        """Leave out the taskset's path. `found` covers its code and its tasks."""
        return {"name": self.name, "version": self.version, **self._info.model_dump(mode="json", exclude={"notes"})}

    def split(self, name: str, count: int) -> list[Item]:
        return [with_answer(item, self._info.answer_field) for item in self._splits[name][:count]]

    def item(self, level: str, rng: random.Random) -> Item:
        return with_answer(rng.choice(self._splits["train"]), self._info.answer_field)

    def example(self, level: str) -> Item:
        return self._info.example

    def content(self, item: Item) -> object:
        return content_of(item)

    def data(self) -> Mapping[str, str]:
        package = {name: text for name, text in self._info.files.items() if name != ENVIRONMENT_FILE}
        return package | train_file(self._splits["train"])

    def grade(self, item: Item, rollout: Rollout) -> float:
        reward, (low, high) = wait_for(self._sandbox.reward(item, rollout)), self._info.reward_range
        if not low - _ROUNDING <= reward <= high + _ROUNDING:
            advice = "set options.reward_range to the lowest and the highest reward that it can give"
            raise InfrastructureFault(f"the taskset gave a reward of {reward:g}, outside {low:g} to {high:g}: {advice}")
        return min(1.0, max(0.0, float(reward - low) / (high - low)))

    def solve(self, item: Item) -> Solution:
        """Return the task's own solution if it has one. Without it, the calls that lead to an answer are not known."""
        if self._info.has_solve:
            solution: Solution = wait_for(self._sandbox.solve(item))
            return solution
        return [], str(item["answer"]) if "answer" in item and not self.tools else None

    def starter(self, task: Task) -> Mapping[str, str]:
        return self._job(task, steps=8, learning_rate=0.00001)

    def reference(self, task: Task) -> Mapping[str, str]:
        if task.models[0].dialect == "compact":
            return self._job(task, steps=12, learning_rate=0.0003)
        return self._job(task, steps=40, learning_rate=0.0001)

    def remark(self, task: Task) -> str:
        sizes = f"{len(self._splits['train'])} tasks to train on, and {task.eval_items} in each held-out split"
        return " ".join([f"The taskset {task.label} gives {sizes}.", *self._info.notes])

    def questions(self, path: Path) -> Iterator[Item]:
        if self.tools:
            raise ConfigError("this model needs the tools of a taskset, which work only on that taskset's own tasks")
        return super().questions(path)

    def _job(self, task: Task, **settings: Any) -> dict[str, str]:
        job_toml = task.job_toml(batch_size=32, group_size=8, temperature=1.0, **settings)
        return {ENVIRONMENT_FILE: self._info.files[ENVIRONMENT_FILE], "job.toml": job_toml}

    @functools.cached_property
    def _splits(self) -> dict[str, list[Item]]:
        taskset = read_taskset(self.config)
        if hash_of_splits(taskset) != self._info.tasks_hash:
            raise ConfigError(f"the tasks of {self.config.taskset} have changed since this task was loaded")
        return divide(taskset)

    @functools.cached_property
    def _sandbox(self) -> SandboxedTaskset:
        files = {**self._info.files, **train_file([self._info.example])}
        return sandboxed_taskset(_guest(self._info.libraries), files)

    def _tool_function(self, tool: TasksetTool) -> Callable[..., Any]:
        async def function(_item: Item, **arguments: Any) -> str:
            return await self._sandbox.call_tool(_item, tool.name, arguments)

        parameters = [inspect.Parameter("_item", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        for parameter in tool.parameters:
            default = inspect.Parameter.empty if parameter.required else None
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(parameter.name, kind, default=default, annotation=parameter.type))
        function.__name__, function.__doc__ = tool.name, tool.description
        vars(function)["__signature__"] = inspect.Signature(parameters)
        return function


def _guest(libraries: tuple[str, ...]) -> Guest:
    environment_type = VerifiersEnvironment()
    environment_type.libraries = libraries
    return environment_type.guest()


def _locate(taskset: str, folder: Path) -> str:
    """Return the absolute path of a local taskset's package or module, or else the id of an installed one."""
    path = (folder / Path(taskset).expanduser()).resolve()
    if not path.exists():
        if taskset.startswith((".", "/", "~")) or taskset.endswith(".py"):
            raise ConfigError(f"options: taskset: there is no file or folder {path}")
        return taskset
    module = path.name.replace("-", "_")
    # A project's folder holds the package under the project's name.
    for candidate in (path / "__init__.py", path / module / "__init__.py", path / "src" / module / "__init__.py"):
        if candidate.is_file():
            return str(candidate.parent)
    for candidate in (path, path / f"{module}.py"):
        if candidate.is_file() and candidate.suffix == ".py":
            return str(candidate)
    raise ConfigError(f"options: taskset: {path} is neither a Python package nor a .py file")
