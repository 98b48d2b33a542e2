"""Imports a taskset on the user's machine, and reads its tasks, its tools and its source.

This is the only place where a taskset runs outside the sandbox, since `load` may need the user's files or the network.
"""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import json
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
import verifiers.v1 as vf
from verifiers.v1.utils.loaders import import_taskset

from trainwright import ConfigError, Item, Tool
from trainwright_verifiers import adapter
from trainwright_verifiers.config import TasksetTool


@dataclass(frozen=True, eq=False)
class LoadedTaskset:
    """What was read from a taskset. It is compared by identity, so that it can key a cache."""

    module: str
    classes: tuple[str, ...]
    """The names of the taskset's class and of its base classes."""
    task_module: str
    task_class: str
    data_module: str
    data_class: str
    config_json: str
    files: dict[str, str | None]
    """The package's files by path. A file that is not text is None."""
    items: tuple[Item, ...]
    tools: tuple[TasksetTool, ...]
    weights: dict[str, float]
    """The weight of each reward function."""
    has_solve: bool


@functools.lru_cache(maxsize=8)
def load_taskset(location: str, config_json: str, max_tasks: int, last_changed: int) -> LoadedTaskset:
    """Load a taskset. `last_changed` only keys the cache. Raises ConfigError, which names all that it needs."""
    try:
        with _imported(location) as module:
            return _read(module, json.loads(config_json), max_tasks)
    except pydantic.ValidationError as error:
        problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
        raise ConfigError(f"the taskset {location} refused its {error.title}: {'; '.join(problems)}") from None
    except adapter.Unsupported as error:
        raise ConfigError(f"the taskset {location} cannot be used: {error}") from None
    except Exception as error:
        raise ConfigError(f"the taskset {location} could not be loaded: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _imported(location: str) -> Iterator[types.ModuleType]:
    """Import an installed taskset, or a local one. A local one is forgotten afterwards, so that its name is free."""
    path = Path(location)
    if not path.is_absolute():
        yield import_taskset(location)
        return
    name = path.stem
    if not name.isidentifier() or name in {"environment", "adapter", "data", *sys.stdlib_module_names}:
        raise adapter.Unsupported(f"{name} cannot be the name of its module: rename {path.name}")
    displaced = {key: sys.modules.pop(key) for key in _modules_of(name)}
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    try:
        yield importlib.import_module(name)
    finally:
        sys.path.remove(str(path.parent))
        for key in _modules_of(name):
            del sys.modules[key]
        sys.modules.update(displaced)


def _modules_of(package: str) -> list[str]:
    return [name for name in sys.modules if name.partition(".")[0] == package]


def _read(module: types.ModuleType, written_config: dict[str, Any], max_tasks: int) -> LoadedTaskset:
    taskset_class = adapter.exported_taskset(module)
    if taskset_class.task_type().NEEDS_CONTAINER:  # Loading such a taskset may download gigabytes.
        raise adapter.Unsupported(f"{taskset_class.task_type().__name__} needs a container")
    config = adapter.config_class(taskset_class).model_validate(written_config)
    tasks = list(itertools.islice(taskset_class(config), max_tasks))
    if not tasks:
        raise adapter.Unsupported("it has no tasks")
    first = tasks[0]
    toolsets = [*taskset_class.toolsets(config), *first.toolsets(first.config)]
    if reasons := [*adapter.obstacles(first, toolsets), *_obstacles_to_rebuilding(tasks, config)]:
        raise adapter.Unsupported("; ".join(reasons))
    weights = {function.__name__: getattr(function, "_vf_weight", 1.0) for function in adapter.hooks(first, "reward")}
    if not weights:
        raise adapter.Unsupported(f"{type(first).__name__} has no reward")
    return LoadedTaskset(
        module=module.__name__,
        classes=tuple(base.__name__ for base in taskset_class.__mro__ if issubclass(base, vf.Taskset)),
        task_module=type(first).__module__,
        task_class=type(first).__name__,
        data_module=type(first.data).__module__,
        data_class=type(first.data).__name__,
        config_json=json.dumps(written_config),
        files=_package_files(module),
        items=tuple(adapter.item_of(task) for task in tasks),
        tools=tuple(_describe(name, method) for name, method in adapter.tools_of(toolsets).items()),
        weights=weights,
        has_solve=hasattr(first, "solve"),
    )


def _obstacles_to_rebuilding(tasks: list[Any], config: Any) -> Iterator[str]:
    """The sandbox rebuilds each task from its data, as verifiers' environment server does."""
    first = tasks[0]
    if any((type(task), type(task.data)) != (type(first), type(first.data)) for task in tasks):
        yield "its tasks are of several classes"
    elif any(task.config.model_dump() != config.task.model_dump() for task in tasks):
        yield "its tasks are not made with self.config.task"
    elif extra := sorted(vars(first).keys() - vars(type(first)(first.data, config.task)).keys()):
        yield f"its tasks keep {extra[0]} outside their data"


def _describe(name: str, method: Any) -> TasksetTool:
    def tool() -> None: ...

    tool.__name__, tool.__doc__ = name, method.__doc__
    vars(tool)["__signature__"] = adapter.tool_signature(method)
    try:
        described = Tool.of(tool)
    except TypeError as error:
        raise adapter.Unsupported(f"the tool {error}") from None
    return TasksetTool(name=name, description=described.description, parameters=described.parameters)


def _package_files(module: types.ModuleType) -> dict[str, str | None]:
    main_file = Path(module.__file__ or "")
    root = main_file.parent if hasattr(module, "__path__") else main_file
    files: dict[str, str | None] = {}
    for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
        name = path.relative_to(root.parent)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            files[name.as_posix()] = None
            with contextlib.suppress(UnicodeDecodeError):
                files[name.as_posix()] = importlib.util.decode_source(path.read_bytes())
    return files
