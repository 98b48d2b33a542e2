"""Builds a kit: the code that another machine needs in order to run a bundle.

Trainwright's packages and most plugins are on no package index, so the kit holds their files.
"""

import functools
import hashlib
import importlib
import importlib.util
import io
import json
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainwright import Bundle, Registry, digest, installed_libraries

UV = "uv==0.13.15"
_KIT_PROGRAM = ("__init__.py", "__main__.py", "node_daemon.py", "shared_host.py")
_ENTRY_POINT_GROUP = "trainwright"
_ALWAYS_SHIPPED = frozenset({"trainwright-core", "trainwright-fleet"})
"""The core has the runner, and the fleet has the preflight."""


@dataclass(frozen=True)
class Kit:
    """A zip application. `python3 KIT ROOT COMMAND` runs the commands that `remote/` documents."""

    name: str
    """A file name that changes whenever the content does."""
    content: bytes


def pack_kit(bundle: Bundle, python: str | None = None) -> Kit:
    """Return the kit for a bundle.

    `python` is the path of an interpreter on the other machine that already has the libraries. If it is given, the kit
    installs nothing from a package index. Raises ModuleNotFoundError if a package to be shipped cannot be found.
    """
    tables = {"inner_trainer": bundle.trainer, "evaluator": bundle.evaluator}
    preflight = {
        "tables": {kind: table for kind, table in tables.items() if table},
        "modules": bundle.plugins,
        "unsafe": bundle.unsafe_no_sandbox,
    }
    task = bundle.task
    preflight_json = json.dumps(preflight)
    return _build_kit(task.family, task.environment, task.libraries, bundle.model.call_format, preflight_json, python)


@functools.lru_cache(maxsize=32)
def _build_kit(
    family: str, environment: str, libraries: tuple[str, ...], call_format: str, preflight_json: str, python: str | None
) -> Kit:
    """Build a kit. The preflight's arguments are passed as JSON so that the cache can hash them."""
    preflight = json.loads(preflight_json)
    modules = preflight["modules"]
    plugins = {("task_family", family), ("environment", environment), ("call_format", call_format)}
    plugins |= {(kind, table["type"]) for kind, table in preflight["tables"].items()}
    registry = Registry(map(importlib.import_module, modules))
    needed = {entry.distribution for entry in registry.entries() if (entry.kind, entry.name) in plugins}
    needed |= installed_libraries(libraries).versions.keys()
    shipped, pins = _resolve_dependencies((needed | _ALWAYS_SHIPPED) - set(modules))

    plan = {"python": python, "version": "{}.{}".format(*sys.version_info), "uv": UV, "pins": sorted(pins)}
    plan["environment"] = digest(plan)[:16]
    files = {
        "__main__.py": b"import sys\nfrom remote.__main__ import main\nmain(*sys.argv)\n",
        **{f"remote/{name}": (resources.files(__package__) / "remote" / name).read_bytes() for name in _KIT_PROGRAM},
        "plan.json": json.dumps({**plan, "check": preflight}).encode(),
    }
    for distribution in shipped:
        files |= _distribution_files(distribution)
    for module in modules:
        files |= _package_files(module.partition(".")[0])
    content = _zip(files)
    return Kit(f"{hashlib.sha256(content).hexdigest()[:16]}.pyz", content)


def _zip(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):  # A bare ZipInfo has a fixed date, so the same files always give the same bytes.
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _resolve_dependencies(roots: set[str]) -> tuple[list[metadata.Distribution], set[str]]:
    """Return the distributions whose files are shipped, and pins of the installed versions of all the others."""
    shipped: dict[str, metadata.Distribution] = {}
    pins = set()
    seen = set()
    pending = [(name, "") for name in sorted(roots)]
    while pending:
        name, extra = pending.pop()
        name = canonicalize_name(name)
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        distribution = metadata.distribution(name)
        if name in _ALWAYS_SHIPPED or _may_be_unpublished(distribution):
            shipped[name] = distribution
        else:
            public_version = distribution.version.partition("+")[0]  # The index has no local versions such as +cpu.
            pins.add(f"{name}=={public_version}")
        for requirement in map(Requirement, distribution.requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(requirement.name, its_extra) for its_extra in ("", *requirement.extras)]
    return list(shipped.values()), pins


def _may_be_unpublished(distribution: metadata.Distribution) -> bool:
    """Return whether a distribution is a Trainwright plugin, or was installed from a folder or from git."""
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    is_plugin = bool(distribution.entry_points.select(group=_ENTRY_POINT_GROUP))
    return is_plugin or "dir_info" in source or "vcs_info" in source


def _distribution_files(distribution: metadata.Distribution) -> dict[str, bytes]:
    """Return a distribution's metadata and packages, by their paths in the kit."""
    folder = f"site/{canonicalize_name(distribution.name).replace('-', '_')}-{distribution.version}.dist-info"
    files = {}
    for name in ("METADATA", "entry_points.txt"):
        files[f"{folder}/{name}"] = (distribution.read_text(name) or "").encode()
    for package in _top_level_packages(distribution):
        files |= _package_files(package)
    return files


def _top_level_packages(distribution: metadata.Distribution) -> set[str]:
    # An editable install lists no source files, so the entry points and the distribution's name are used as well.
    from_files = {file.parts[0].removesuffix(".py") for file in distribution.files or () if file.suffix == ".py"}
    from_entry_points = {point.module.partition(".")[0] for point in distribution.entry_points}
    packages = {name for name in from_files | from_entry_points if name.isidentifier() and not name.startswith("_")}
    return packages or {distribution.name.replace("-", "_")}


def _package_files(package: str) -> dict[str, bytes]:
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(f"cannot send {package} to another machine, because it cannot be imported here")
    files = {}
    for location in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        for file in _visible_files(location):
            files[f"site/{file.relative_to(location.parent).as_posix()}"] = file.read_bytes()
    return files


def _visible_files(path: Path) -> Iterator[Path]:
    """Yield the files under a path. Hidden files are left out, because a .env file may hold keys."""
    if path.is_file():
        yield path
        return
    for child in path.iterdir():
        if not child.name.startswith((".", "__pycache__")):
            yield from _visible_files(child)
