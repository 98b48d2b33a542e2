"""Lists every setting together with the defaults of the plugins that the settings select."""

from typing import Any

from trainwright.config.schema import PLUGIN_TABLES, Settings
from trainwright.config.selection import is_missing_default, selected_plugin, with_outer_defaults
from trainwright.episodes.reward import configured_reward
from trainwright.registry import Registry
from trainwright.tasks.loading import load_outer_tasks


def effective_settings(settings: Settings, registry: Registry) -> dict[str, Any]:
    """Return all settings as a nested table. Raises ConfigError for any mistake in them.

    A default plugin that is not installed is no mistake, because the user's commands may not need it.
    """
    settings = with_outer_defaults(settings, registry)
    if settings.outer.tasks:
        load_outer_tasks(settings, registry)
    table = settings.model_dump(mode="json")
    for name in PLUGIN_TABLES:
        if not is_missing_default(name, settings, registry):
            table[name] |= selected_plugin(name, settings, registry)[1].model_dump(mode="json")
    terms = configured_reward(settings, registry).terms
    table["reward"]["terms"] = {name: term.config.model_dump(mode="json") for name, term in terms.items()}
    return table
