"""Finds the files of the installed packages that sandboxed code may import, and of the packages that those require."""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from .errors import SandboxUnavailable

_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)\s*(?:\[(?P<extras>[^\]]*)\])?")
_EXTRA_MARKER = re.compile(r"""\bextra\s*==\s*["']([^"']+)["']""")


@dataclass(frozen=True)
class Libraries:
    """Some installed packages, together with everything that they require."""

    preloaded: tuple[str, ...]
    """The modules to import before confinement, which may load system libraries."""
    paths: dict[str, str]
    """Each readable file or folder, by the name that it has in site-packages."""
    versions: dict[str, str]
    """The version of each distribution, by its name."""

    @property
    def modules(self) -> set[str]:
        """The top-level modules that sandboxed code can import with these libraries, including the standard ones."""
        return {"trainwright", *sys.stdlib_module_names, *_module_names(self.paths)}


@functools.cache
def find_libraries(names: tuple[str, ...]) -> Libraries:
    """Look up packages by the names under which they are installed or imported.

    Raises SandboxUnavailable if one is missing, or would reveal Trainwright or a plugin, whose code makes hidden items.
    """
    preloaded: list[str] = []
    paths: dict[str, str] = {}
    versions: dict[str, str] = {}
    for name in names:
        listed = _distribution_of(name)
        for distribution in _with_requirements(listed):
            if distribution.name == "trainwright-core" or distribution.entry_points.select(group="trainwright"):
                raise SandboxUnavailable(f"{name} would let a job read {distribution.name}, which must stay hidden")
            paths |= _top_level_paths(distribution)
            versions[distribution.name] = distribution.version
        own_modules = _module_names(_top_level_paths(listed))
        if name.partition(".")[0] in own_modules:
            preloaded.append(name)
        else:
            preloaded += sorted(module for module in own_modules if not module.startswith("_"))
    return Libraries(tuple(preloaded), paths, versions)


def _distribution_of(name: str) -> metadata.Distribution:
    package = name.partition(".")[0]
    found = _installed(name) or _installed(package)
    if found is None and (owners := metadata.packages_distributions().get(package)):
        found = _installed(owners[0])
    if found is None:
        raise SandboxUnavailable(f"the library {name} is not installed: install it in the Python that runs the job")
    return found


def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None) if name else None


def _with_requirements(listed: metadata.Distribution) -> Iterator[metadata.Distribution]:
    """Yield a distribution and the installed ones that it requires. One for another platform is simply not there."""
    wanted = [(listed.name, "")]
    for name, extra in wanted:
        if (distribution := _installed(name)) is None:
            continue
        if not extra:
            yield distribution
        for text in distribution.requires or ():
            requirement = _REQUIREMENT.match(text)
            if requirement and extra in (_EXTRA_MARKER.findall(text) or [""]):
                for its_extra in {"", *re.findall(r"[\w.-]+", requirement["extras"] or "")}:
                    if (requirement["name"], its_extra) not in wanted:
                        wanted.append((requirement["name"], its_extra))


def _top_level_paths(distribution: metadata.Distribution) -> dict[str, str]:
    names = {line.partition(",")[0].partition("/")[0] for line in (distribution.read_text("RECORD") or "").splitlines()}
    entries = [Path(str(distribution.locate_file(name))) for name in names - {"", "..", "__pycache__"}]
    if not _module_names(names):  # An editable install lists none of its source files.
        spec = importlib.util.find_spec(distribution.name.lower().replace("-", "_").partition(".")[0])
        if spec:
            entries += map(Path, spec.submodule_search_locations or [str(spec.origin)])
    return {entry.name: str(entry.resolve()) for entry in entries if entry.exists()}


def _module_names(entries: Iterable[str]) -> set[str]:
    names = {entry.partition(".")[0] for entry in entries if "." not in entry or entry.endswith((".py", ".so"))}
    return {name for name in names if name.isidentifier() and not name.startswith("__")}
