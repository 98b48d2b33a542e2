"""The base class that every kind of plugin shares."""

from abc import ABC
from typing import Any, ClassVar

from trainwright.inputs.tables import Table


class Plugin(ABC):
    """A class that a hook registers. It has a name and may have a nested `Config` that describes its settings."""

    plugin_kind: ClassVar[str]
    """The kind of plugin, such as "provider". Each kind's base class sets it."""
    name: ClassVar[str]
    """The name that settings use to select the plugin. It is unique within its kind."""
    version: ClassVar[int] = 1
    """Raise the version when the plugin's results change, so that stored results are not reused."""

    Config: ClassVar[type[Table]] = Table

    def __init__(self, config: Table | None = None) -> None:
        self.config: Any = self.Config() if config is None else config

    def identity(self) -> dict[str, Any]:
        """Return everything about this plugin that can change a result. Cache keys include it.

        Settings that are at their defaults are left out, so a change of a default needs a new `version`.
        """
        changed_settings = self.config.model_dump(mode="json", exclude_defaults=True)
        return {"name": self.name, "version": self.version, **changed_settings}


def config_table(plugin: Plugin) -> dict[str, Any]:
    """Return the table from which `Registry.build` can make the same plugin in another process."""
    return {"type": plugin.name, **plugin.config.model_dump(mode="json")}
