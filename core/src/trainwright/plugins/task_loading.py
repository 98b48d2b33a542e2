"""From `family[:level]` or a task file to a task."""

from pathlib import Path
from typing import Any

from trainwright.errors import ConfigError
from trainwright.inputs.tables import Table, nearest, validate
from trainwright.inputs.text import read_table
from trainwright.plugins.registry import Registry
from trainwright.settings.schema import DATA_FILES, TASK_FILES, Settings
from trainwright.tasks import models
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task


class _TaskFile(Table):
    family: str
    level: str | None = None
    description: str | None = None
    models: list[Any] | None = None
    limits: dict[str, Any] = {}
    eval_items: int | None = None
    options: dict[str, Any] = {}
    max_jobs: int | None = None
    compute_tokens: int | None = None
    label: str | None = None


def load_task(spec: str, registry: Registry, base_model: str | None = None) -> Task:
    """Read a task. `base_model` replaces its models with that one."""
    path = Path(spec).expanduser()
    if path.suffix.lower() in TASK_FILES:
        written, base = validate(_TaskFile, read_table(path), lambda _: spec), path.parent
    elif path.suffix.lower() in DATA_FILES:
        written, base = _TaskFile(family="dataset", options={"file": spec}), Path()
    else:
        name, _, level = spec.partition(":")
        written, base = _TaskFile(family=name, level=level or None), Path()
    if base_model:
        written = written.model_copy(update={"models": [models.locate(base_model, Path())]})
    try:
        family = registry.get("task_family", written.family)
    except ConfigError as error:
        raise ConfigError(f"{spec}: {error}") from None
    validate(family.Config, written.options, lambda _: spec, ("options",))
    try:
        table = _fill_in(_TaskFile(**family.settle(written.model_dump(exclude_none=True), base)), family, base)
    except ConfigError as error:
        raise ConfigError(str(error) if str(error).startswith(f"{path.resolve()}:") else f"{spec}: {error}") from None
    task = validate(Task, table, lambda _: spec)
    if len({model.name for model in task.models}) < len(task.models):
        raise ConfigError(f"{spec}: models: a model is listed twice")
    return task


def outer_tasks(settings: Settings, registry: Registry) -> tuple[tuple[Task, ...], tuple[Task, ...]]:
    """The tasks that the outer loop trains on, and those that it only scores."""
    tasks, held_out = (
        tuple(load_task(spec, registry, settings.base_model).shortened(settings.outer.max_job_steps) for spec in specs)
        for specs in (settings.outer.tasks or [settings.task], settings.outer.held_out)
    )
    key = ("outer", "tasks") if settings.outer.tasks else ("task",)
    for task in tasks:
        if registry.get("task_family", task.family).held_out or task.name in [other.name for other in held_out]:
            where = f"{settings.source(key)}: {'.'.join(key)}"
            raise ConfigError(f"{where}: {task.name} is held out, so no agent may be trained on it. Use outer.held_out")
    return tasks, held_out


def family_of(task: Task, registry: Registry) -> Family:
    kind = registry.get("task_family", task.family)
    family: Family = kind(kind.Config(**task.options))
    return family


def _fill_in(written: _TaskFile, family: type[Family], base: Path) -> dict[str, Any]:
    name = written.level or next(iter(family.levels))
    if name not in family.levels:
        raise ConfigError(f"unknown level {name!r}; {nearest(name, family.levels)}")
    defaults = family.levels[name].model_dump()
    table = defaults | written.model_dump(exclude_none=True) | {"level": name}
    table["limits"] = defaults["limits"] | written.limits
    dialects = {model.name: model.dialect for level in family.levels.values() for model in level.models}

    def complete(entry: Any) -> Any:
        entry = {"name": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or not entry["name"]:
            return entry
        name = models.locate(entry["name"], base)
        dialect = entry.get("dialect") or dialects.get(name) or models.describe(name, entry.get("revision")).dialect
        return {**entry, "name": name, "dialect": dialect}

    return table | {"models": [complete(entry) for entry in table["models"]]}
