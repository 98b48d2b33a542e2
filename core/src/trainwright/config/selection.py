"""Looks up the plugins that the settings select, and checks their configs."""

from typing import Any

from trainwright.config.schema import PLUGIN_TABLES, Settings
from trainwright.errors import ConfigError
from trainwright.inputs.tables import Key, Table
from trainwright.registry import Registry


def find_plugin(kind: str, name: str, key: Key, settings: Settings, registry: Registry) -> Any:
    """Return a plugin's class. If there is none, the ConfigError names the setting `key` and where it was set."""
    try:
        return registry.get(kind, name)
    except ConfigError as error:
        raise ConfigError(f"{settings.source(key)}: {'.'.join(key)}: {error}") from None


def selected_plugin(table: str, settings: Settings, registry: Registry) -> tuple[Any, Table]:
    """Return the class that a table such as "provider" selects, and its validated config."""
    plugin = find_plugin(PLUGIN_TABLES[table], getattr(settings, table).type, (table, "type"), settings, registry)
    return plugin, settings.config_for(plugin, table)


def build_selected(table: str, settings: Settings, registry: Registry) -> Any:
    """Create the plugin that a table selects."""
    plugin, config = selected_plugin(table, settings, registry)
    return plugin(config)


def is_missing_default(table: str, settings: Settings, registry: Registry) -> bool:
    """Return whether a table selects its default plugin, gives it no config, and that plugin is not installed."""
    selection = getattr(settings, table)
    is_default = selection.type == Settings.model_fields[table].default.type and not selection.model_extra
    return is_default and not registry.has(PLUGIN_TABLES[table], selection.type)


def check_plugin_configs(settings: Settings, registry: Registry) -> None:
    """Validate the config of every selected plugin that is installed, so that any command reports a mistake."""
    for table, kind in PLUGIN_TABLES.items():
        selection = getattr(settings, table)
        if selection.model_extra and registry.has(kind, selection.type):
            selected_plugin(table, settings, registry)


def with_outer_defaults(settings: Settings, registry: Registry) -> Settings:
    """Fill the `[outer]` keys that were not given with the selected outer trainer's own defaults.

    A user who names any task gets none of the trainer's default tasks, not even its held-out tasks.
    """
    if not registry.has("outer_trainer", settings.outer.type):
        return settings
    given = set(settings.outer.model_fields_set)
    if "tasks" in given or "task" in settings.model_fields_set:
        given |= {"tasks", "held_out"}
    trainer_defaults = registry.get("outer_trainer", settings.outer.type).defaults
    missing = {key: value for key, value in trainer_defaults.items() if key not in given}
    return settings.model_copy(update={"outer": settings.outer.model_copy(update=missing)})
