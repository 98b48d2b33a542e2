"""Builds a task from `family[:level]`, a task file, a data file or the name of a Hugging Face data set."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainwright import defaults
from trainwright.config.schema import DATA_FILE_SUFFIXES, TASK_FILE_SUFFIXES, Settings
from trainwright.errors import ConfigError
from trainwright.inputs.tables import Table, suggestion, validate
from trainwright.inputs.text import MAX_FILE_BYTES, read_table, read_text
from trainwright.registry import Registry
from trainwright.sandbox.errors import SandboxUnavailable
from trainwright.sandbox.libraries import Libraries, find_libraries
from trainwright.tasks import models
from trainwright.tasks.family import Family
from trainwright.tasks.noise import with_wrong_demonstrations
from trainwright.tasks.task import GRPO, Task

_DATA_SET_PREFIX = "hf:"


class _TaskFile(Table):
    """The keys that a task file may have. The family's level supplies those that are left out."""

    family: str
    """The name of the task family."""
    level: str | None = None
    """One of the family's levels. The default is its first level."""
    description: str | None = None
    """The sentence that tells the agent what to teach the model."""
    models: list[Any] | None = None
    """The small models that a job may train.

    Each is a Hugging Face id, a folder relative to the file, or a table with `name`, `dialect`, `call_format` and
    `revision`. By default, the dialect and the call format come from the model's chat template.
    """
    limits: dict[str, Any] = {}
    """The most that a job may ask for."""
    eval_items: int | None = None
    """The number of items on which a model is scored."""
    options: dict[str, Any] = {}
    """The family's own settings."""
    max_jobs: int | None = None
    """How many jobs the agent may train. The default is 1, and a higher number allows experiments."""
    compute_tokens: int | None = None
    """How many tokens all of an episode's jobs may train on together."""
    label: str | None = None
    """A name that tells apart tasks of the same family and level. The task is then called `family:level@label`."""
    methods: tuple[str, ...] | None = None
    """The training methods that a job's stages may use. The default is `grpo`, unless the level also allows `sft`."""
    environment: str | None = None
    """The form in which the agent writes its environment. The default is "python"."""
    libraries: tuple[str, ...] | None = None
    """The installed packages that a job's code may import, in addition to the standard library."""
    demonstration_noise: float | None = None
    """The share of the demonstrations, in the starter and the reference job, that solve another item.

    The grader stays right, so this imitates a weak teacher. An agent that edits environment.py can undo it.
    """


def load_task(spec: str, registry: Registry, settings: Settings, options: Mapping[str, Any] | None = None) -> Task:
    """Return the task that `spec` names, with `options` in place of the same keys of its own. Raises ConfigError."""
    written, folder = _read_spec(spec)
    written = written.model_copy(update={"options": {**written.options, **(options or {})}})
    if settings.base_model:
        written = written.model_copy(update={"models": [models.locate_model(settings.base_model, Path())]})
    try:
        family = registry.get("task_family", written.family)
        if written.environment is not None:
            registry.get("environment", written.environment)
        _check_libraries(written.libraries or (), family)
    except ConfigError as error:
        raise ConfigError(f"{spec}: {error}") from None
    level = family.levels.get(written.level or next(iter(family.levels)))
    methods = (level and level.methods) or family.methods
    if written.methods is None and methods != (GRPO,):
        written = written.model_copy(update={"methods": _usable_methods(methods, settings, registry)})
    validate(family.Config, written.options, lambda _: spec, ("options",))
    try:
        completed = _TaskFile(**family.settle(written.model_dump(exclude_none=True), folder))
        table = _with_level_defaults(completed, family, folder, registry)
    except ConfigError as error:
        names_the_file = str(error).startswith((f"{Path(spec).expanduser().resolve()}:", f"{spec}:"))
        raise ConfigError(str(error) if names_the_file else f"{spec}: {error}") from None
    task = validate(Task, table, lambda _: spec)
    if len({model.name for model in task.models}) < len(task.models):
        raise ConfigError(f"{spec}: models: a model is listed twice")
    if task.demonstration_noise and family.environment != defaults.ENVIRONMENT:
        raise ConfigError(f"{spec}: demonstration_noise: the family {task.family} has no plain-Python job to add it to")
    return task


def load_outer_tasks(settings: Settings, registry: Registry) -> tuple[tuple[Task, ...], tuple[Task, ...]]:
    """Return the tasks that a run trains on, and the held-out tasks that it only scores."""

    def load(spec: str) -> Task:
        return load_task(spec, registry, settings).shortened(settings.outer.max_job_steps)

    tasks = tuple(map(load, settings.outer.tasks or [settings.task]))
    held_out = tuple(map(load, settings.outer.held_out))
    key = ("outer", "tasks") if settings.outer.tasks else ("task",)
    for task in tasks:
        if registry.get("task_family", task.family).held_out or task.name in [other.name for other in held_out]:
            where = f"{settings.source(key)}: {'.'.join(key)}"
            raise ConfigError(f"{where}: {task.name} is held out, so no agent may be trained on it. Use outer.held_out")
    return tasks, held_out


def family_of(task: Task, registry: Registry) -> Family:
    """Create the task's family, configured with the task's options."""
    family_class = registry.get("task_family", task.family)
    family: Family = family_class(family_class.Config(**task.options))
    if task.demonstration_noise:
        _change_jobs(family, lambda files: with_wrong_demonstrations(files, task.demonstration_noise))
    if task.environment != family.environment:
        environment_type = registry.get("environment", task.environment)()
        _change_jobs(family, lambda files: environment_type.from_plain_python(files, family))
    return family


def installed_libraries(names: Sequence[str]) -> Libraries:
    """Look up a task's `libraries` on this machine. Raises ConfigError if one is missing, or may not be imported."""
    try:
        return find_libraries(tuple(names))
    except SandboxUnavailable as error:
        raise ConfigError(f"libraries: {error}") from None


def _check_libraries(libraries: Sequence[str], family: type[Family]) -> None:
    if revealed := sorted(installed_libraries(libraries).modules & set(family.generator_modules)):
        raise ConfigError(f"libraries: a job could import {revealed[0]}, which makes this task's hidden items")


def _change_jobs(family: Family, change: Callable[[Mapping[str, str]], Mapping[str, str]]) -> None:
    """Make a family give a changed starter and reference job, to whichever agent or plugin asks."""
    starter, reference = family.starter, family.reference
    vars(family).update(starter=lambda task: change(starter(task)), reference=lambda task: change(reference(task)))


def _read_spec(spec: str) -> tuple[_TaskFile, Path]:
    """Return the keys that `spec` gives, and the folder that their relative paths start from."""
    path = Path(spec).expanduser()
    if spec.startswith(_DATA_SET_PREFIX) or path.suffix.lower() in DATA_FILE_SUFFIXES or _holds_json_rows(path):
        return _TaskFile(family=defaults.DATA_FILE_FAMILY, options={"file": spec}), Path()
    if path.suffix.lower() in TASK_FILE_SUFFIXES:
        return validate(_TaskFile, read_table(path), lambda _: spec), path.parent
    name, _, level = spec.partition(":")
    return _TaskFile(family=name, level=level or None), Path()


def _holds_json_rows(path: Path) -> bool:
    """Tell a .json data file from a .json task file. A file that could be either is taken for a task file."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    if path.stat().st_size > MAX_FILE_BYTES:
        return True
    text = read_text(path).lstrip()
    if re.match(r"\[\s*\{", text):
        return True
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    if not isinstance(first, dict) or "family" in first or "options" in first:
        return False
    other_values = [value for key, value in first.items() if key not in _TaskFile.model_fields]
    return text[end:].lstrip().startswith("{") or any(isinstance(value, list | dict) for value in other_values)


def _usable_methods(methods: tuple[str, ...], settings: Settings, registry: Registry) -> tuple[str, ...]:
    """Return a task's default methods, without those that the configured trainer does not implement."""
    if not registry.has("inner_trainer", settings.inner.type):
        return methods
    implemented = registry.get("inner_trainer", settings.inner.type).methods
    return tuple(method for method in methods if method in implemented) or methods


def _with_level_defaults(written: _TaskFile, family: type[Family], folder: Path, registry: Registry) -> dict[str, Any]:
    name = written.level or next(iter(family.levels))
    if name not in family.levels:
        raise ConfigError(f"unknown level {name!r}; {suggestion(name, family.levels)}")
    level = family.levels[name].model_dump(exclude={"methods"})
    table = level | written.model_dump(exclude_none=True) | {"level": name}
    table["limits"] = level["limits"] | written.limits
    table["models"] = [_complete_model(entry, family, folder, registry) for entry in table["models"]]
    return table


def _complete_model(entry: Any, family: type[Family], folder: Path, registry: Registry) -> Any:
    """Resolve a model's folder and find its dialect. An invalid entry is left for validation to report."""
    if isinstance(entry, str):
        entry = {"name": entry}
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or not entry["name"]:
        return entry
    name = models.locate_model(entry["name"], folder)
    known_dialects = {model.name: model.dialect for level in family.levels.values() for model in level.models}
    dialect = entry.get("dialect") or known_dialects.get(name)
    return {**entry, "name": name, "dialect": dialect or models.describe(name, registry, entry.get("revision")).dialect}
