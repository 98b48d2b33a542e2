"""Finds the installed plugins. There is no global registry: code that needs a registry creates or is given one."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import click
import pluggy

from trainwright import defaults, hookspecs
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.hookspecs import KINDS
from trainwright.inputs.tables import suggestion
from trainwright.log import get_logger, redact

ENTRY_POINT_GROUP = "trainwright"

log = get_logger("plugins")


@dataclass(frozen=True)
class Entry:
    """A registered plugin, with the distribution that it came from."""

    kind: str
    name: str
    distribution: str
    version: str
    plugin: Any
    """The plugin's class, or the click command itself."""


class Registry:
    """The installed plugins, plus those of the `extra` modules or objects that implement hooks.

    Raises TrainwrightError, naming the distribution, if a plugin fails to load or two plugins have the same name.
    """

    def __init__(self, extra: Iterable[object] = ()) -> None:
        self.extra_modules: list[str] = []
        """The names of those `extra` modules that a job's process can import too."""
        self._entries: dict[tuple[str, str], Entry] = {}
        self._managers: list[tuple[str, pluggy.PluginManager]] = []
        for point in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
            if point.dist:
                self._load(point, point.dist.name, point.dist.version)
            else:
                self._load(point, point.name, "unknown")
        for module in extra:
            if inspect.ismodule(module) and module.__spec__ and module.__name__ != "__main__":
                self.extra_modules.append(module.__name__)
            self._load(module, getattr(module, "__name__", type(module).__name__), "unknown")

    def entries(self, kind: str | None = None) -> list[Entry]:
        """Return the plugins of one kind, or of all kinds, sorted by kind and name."""
        found = [entry for entry in self._entries.values() if kind in (None, entry.kind)]
        return sorted(found, key=lambda entry: (list(KINDS).index(entry.kind), entry.name))

    def has(self, kind: str, name: str) -> bool:
        """Return whether a plugin of this kind and name is registered."""
        return (kind, name) in self._entries

    def get(self, kind: str, name: str) -> Any:
        """Return the class that is registered under this name.

        Raises ConfigError with a similar name, or with the command that installs the plugin.
        """
        if self.has(kind, name):
            return self._entries[kind, name].plugin
        label = kind.replace("_", " ")
        known = [entry.name for entry in self.entries(kind)]
        # In a name such as reasoning_gym/chain_sum, the first part names a package that offers many plugins.
        package = name.partition("/")[0]
        package_is_installed = any(other.partition("/")[0] == package for other in known)
        for folder, kinds in defaults.INSTALL_HINTS.items():
            if package in kinds.get(kind, ()) and not package_is_installed:
                advice = f"In a Trainwright clone: pip install ./{folder}"
                raise ConfigError(f"the {label} {name} is not installed. {advice}")
        raise ConfigError(f"unknown {label} {name!r}; {suggestion(name, known)}")

    def build(self, kind: str, table: Mapping[str, Any]) -> Any:
        """Create the plugin that `table["type"]` names, with the table's other keys as its config."""
        plugin = self.get(kind, table["type"])
        return plugin(plugin.Config(**{key: value for key, value in table.items() if key != "type"}))

    @property
    def distributions(self) -> set[str]:
        """The names of the distributions whose hooks are loaded."""
        return {distribution for distribution, _ in self._managers}

    def call_hook(self, hook: str, **arguments: Any) -> None:
        """Call a hook of every plugin, and let any exception through."""
        for _, manager in self._managers:
            getattr(manager.hook, hook)(**arguments)

    def first_answer(self, hook: str, **arguments: Any) -> Any:
        """Ask each plugin in turn, starting with the one that was loaded last, and return the first answer or None."""
        answers = (getattr(manager.hook, hook)(**arguments) for _, manager in reversed(self._managers))
        return next((answer for answer in answers if answer is not None), None)

    def notify(self, hook: str, **arguments: Any) -> None:
        """Tell every plugin about an event. A plugin that raises only causes a warning, since work is under way."""
        for distribution, manager in self._managers:
            try:
                getattr(manager.hook, hook)(**arguments)
            except Exception as error:
                log.warning(f"the plugin {distribution} failed in {hook}", cause=redact(repr(error)))

    def _load(self, source: object, distribution: str, version: str) -> None:
        # Each plugin has a manager of its own, so that every failure can be traced to one distribution.
        manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(source.load() if isinstance(source, metadata.EntryPoint) else source)
            manager.check_pending()
            for name, kind in KINDS.items():
                getattr(manager.hook, kind.hook)(register=functools.partial(self._add, name, distribution, version))
        except Exception as error:
            cause = error if isinstance(error, TrainwrightError) else f"{type(error).__name__}: {error}"
            raise TrainwrightError(
                f"the plugin {distribution} failed to load: {cause}. Repair it, or: pip uninstall {distribution}"
            ) from error
        self._managers.append((distribution, manager))

    def _add(self, kind: str, distribution: str, version: str, plugin: Any) -> None:
        name = getattr(plugin, "name", None)
        if not _is_of_kind(plugin, kind) or not isinstance(name, str):
            raise TrainwrightError(f"{plugin!r} is not a {KINDS[kind].base_class} with a name")
        if inspect.isabstract(plugin):
            raise TrainwrightError(f"the {kind} {name} lacks {', '.join(sorted(plugin.__abstractmethods__))}")
        if self.has(kind, name):
            raise TrainwrightError(f"{self._entries[kind, name].distribution} also has a {kind} named {name}")
        self._entries[kind, name] = Entry(kind, name, distribution, version, plugin)


def _is_of_kind(plugin: object, kind: str) -> bool:
    if kind == "command":
        return isinstance(plugin, click.Command)
    return isinstance(plugin, type) and any(vars(base).get("plugin_kind") == kind for base in plugin.__mro__)
