"""Builds the plugins that the settings select."""

from typing import Any

from trainwright.episodes.reward import Reward
from trainwright.errors import ConfigError
from trainwright.inputs.tables import Key, Table, validate
from trainwright.plugins.registry import Registry
from trainwright.plugins.task_loading import outer_tasks
from trainwright.settings.schema import PLUGIN_TABLES, Settings


def chosen(table: str, settings: Settings, registry: Registry) -> tuple[Any, Table]:
    """The class that a table selects, and its checked config."""
    plugin = _find(PLUGIN_TABLES[table], getattr(settings, table).type, (table, "type"), settings, registry)
    return plugin, settings.config_for(plugin, table)


def chosen_reward(settings: Settings, registry: Registry) -> Reward:
    terms = {}
    for name in settings.reward.weights | settings.reward.terms:
        key = ("reward", "weights" if name in settings.reward.weights else "terms", name)
        term = _find("reward", name, key, settings, registry)
        given = settings.reward.terms.get(name, {})
        terms[name] = term(validate(term.Config, given, settings.source, ("reward", "terms", name)))
    return Reward(settings.reward, terms)


def check_installed(settings: Settings, registry: Registry) -> None:
    """Check every table whose plugin is installed, so that a mistake shows whichever command comes first."""
    for table, kind in PLUGIN_TABLES.items():
        selection = getattr(settings, table)
        if selection.model_extra and any(entry.name == selection.type for entry in registry.entries(kind)):
            chosen(table, settings, registry)


def with_outer_defaults(settings: Settings, registry: Registry) -> Settings:
    """The outer trainer's own defaults, under what was given. Whoever names a task gets none of its tasks."""
    given = set(settings.outer.model_fields_set)
    if "tasks" in given or "task" in settings.model_fields_set:
        given |= {"tasks", "held_out"}
    for entry in registry.entries("outer_trainer"):
        if entry.name == settings.outer.type:
            missing = {key: value for key, value in entry.plugin.defaults.items() if key not in given}
            return settings.model_copy(update={"outer": settings.outer.model_copy(update=missing)})
    return settings


def effective_settings(settings: Settings, registry: Registry) -> dict[str, Any]:
    """Every setting, with the defaults of the plugins that it selects."""
    settings = with_outer_defaults(settings, registry)
    if settings.outer.tasks:
        outer_tasks(settings, registry)
    table = settings.model_dump(mode="json")
    for name in PLUGIN_TABLES:
        table[name] |= chosen(name, settings, registry)[1].model_dump(mode="json")
    terms = chosen_reward(settings, registry).terms
    table["reward"]["terms"] = {name: term.config.model_dump(mode="json") for name, term in terms.items()}
    return table


def _find(kind: str, name: str, key: Key, settings: Settings, registry: Registry) -> Any:
    try:
        return registry.get(kind, name)
    except ConfigError as error:
        raise ConfigError(f"{settings.source(key)}: {'.'.join(key)}: {error}") from None
