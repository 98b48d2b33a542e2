"""Writes a new plugin's package from the templates beside this file."""

import keyword
import re
from importlib import resources
from pathlib import Path
from string import Template

from trainwright.disk import write_atomically
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.registry import Registry

KINDS = {
    "family": ("task_family", "FamilySuite", "trainwright run --task $name"),
    "provider": ("provider", "ProviderSuite", "trainwright run --provider $name"),
    "reward": ("reward", "RewardSuite", "trainwright run --set reward.weights.$name=1"),
    "outer_trainer": ("outer_trainer", "OuterTrainerSuite", "trainwright train --outer $name"),
}
"""Each with the registry's name for it, its conformance suite, and a command that uses it."""


def scaffold(kind: str, name: str, parent: Path, registry: Registry) -> Path:
    """Write the package into a new folder under `parent`, and return that folder."""
    name = name.replace("-", "_")
    title = name.title().replace("_", "")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > 40 or keyword.iskeyword(title):
        raise ConfigError(f"{name!r} cannot name a plugin: use up to 40 small letters, digits and underscores")
    registered, suite, command = KINDS[kind]
    distribution = f"trainwright-{name.replace('_', '-')}"
    for entry in registry.entries():
        if (entry.kind, entry.name) == (registered, name) or distribution == entry.distribution or name == "core":
            raise ConfigError(f"the name {name} is taken by an installed package")
    folder = parent / distribution
    if folder.exists():
        raise TrainwrightError(f"{folder} already exists")
    values = {"name": name, "Name": title, "module": f"trainwright_{name}", "distribution": distribution}
    values |= {"suite": suite, "kind": kind.replace("_", " "), "command": Template(command).substitute(name=name)}
    templates = resources.files(__name__)
    targets = {"pyproject.toml": "pyproject.toml", "README.md": "README.md", "test.py": f"tests/test_{name}.py"}
    sources = {target: templates / f"{source}.txt" for source, target in targets.items()}
    sources |= {
        f"src/{values['module']}/{file.name.removesuffix('.txt')}": file for file in (templates / kind).iterdir()
    }
    for target, source in sources.items():
        write_atomically(folder / target, Template(source.read_text("utf-8")).substitute(values))
    return folder
