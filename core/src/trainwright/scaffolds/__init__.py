"""Writes a new plugin's package from the templates in this folder."""

import keyword
import re
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from string import Template

from trainwright.disk import write_atomically
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.registry import Registry

_MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class _Kind:
    registry_kind: str
    suite: str
    """The conformance suite that the new package's test subclasses."""
    example_command: str
    """A command that uses the plugin, for the package's README."""


KINDS = {
    "family": _Kind("task_family", "FamilySuite", "trainwright run --task {name}"),
    "provider": _Kind("provider", "ProviderSuite", "trainwright run --provider {name}"),
    "reward": _Kind("reward", "RewardSuite", "trainwright run --set reward.weights.{name}=1"),
    "outer_trainer": _Kind("outer_trainer", "OuterTrainerSuite", "trainwright train --outer {name}"),
}
"""The kinds of plugin that have templates, by the name of their template folder."""


def scaffold(kind: str, name: str, parent: Path, registry: Registry) -> Path:
    """Write a plugin's package into a new folder under `parent`, and return that folder.

    Raises ConfigError if the name is invalid or taken, and TrainwrightError if the folder exists.
    """
    name = name.replace("-", "_")
    class_name = name.title().replace("_", "")
    module = f"trainwright_{name}"
    distribution = module.replace("_", "-")
    if not _is_valid_name(name) or keyword.iskeyword(class_name):
        raise ConfigError(
            f"{name!r} cannot name a plugin: use up to {_MAX_NAME_LENGTH} lowercase letters, digits and underscores,"
            " start with a letter, and avoid 'true', 'false' and 'none'"
        )
    installed = registry.distributions | {"trainwright-core"}
    if registry.has(KINDS[kind].registry_kind, name) or distribution in installed:
        raise ConfigError(f"the name {name} is taken by an installed package. Choose another name")
    folder = parent / distribution
    if folder.exists():
        raise TrainwrightError(f"{folder} already exists. Choose another name, or move that folder")

    placeholders = {
        "name": name,
        "Name": class_name,
        "module": module,
        "distribution": distribution,
        "kind": kind.replace("_", " "),
        "suite": KINDS[kind].suite,
        "command": KINDS[kind].example_command.format(name=name),
    }
    for path, template in _templates(kind, name, module).items():
        write_atomically(folder / path, Template(template.read_text("utf-8")).substitute(placeholders))
    return folder


def _is_valid_name(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) is not None


def _templates(kind: str, name: str, module: str) -> dict[str, Traversable]:
    """Return the template of each file, by the file's path in the new package."""
    folder = resources.files(__name__)
    templates = {
        "pyproject.toml": folder / "pyproject.toml.txt",
        "README.md": folder / "README.md.txt",
        f"tests/test_{name}.py": folder / "test.py.txt",
    }
    for template in (folder / kind).iterdir():
        templates[f"src/{module}/{template.name.removesuffix('.txt')}"] = template
    return templates
