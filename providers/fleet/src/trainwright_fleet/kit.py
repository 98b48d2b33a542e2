"""What another machine needs to run a bundle. Our packages and most plugins are on no index, so their files travel."""

import functools
import hashlib
import importlib
import importlib.util
import io
import json
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainwright.jobs.bundle import Bundle
from trainwright.jobs.folder import JobFolder
from trainwright.registry import ENTRY_POINT_GROUP, Registry
from trainwright.rollout.digest import digest

UV = "uv==0.13.15"
_CORE = "trainwright-core"


@dataclass(frozen=True)
class Kit:
    """A zip application: `python3 KIT ROOT COMMAND` runs `remote/station.py`, which lists the commands."""

    name: str
    """A file name that changes with the content."""
    content: bytes


def pack_kit(bundle: Bundle, python: str | None = None) -> Kit:
    """With `python`, an interpreter there that has the libraries, nothing is installed from an index."""
    tables = {"inner_trainer": bundle.trainer, "evaluator": bundle.evaluator}
    check = {
        "tables": {k: v for k, v in tables.items() if v},
        "modules": bundle.plugins,
        "unsafe": bundle.unsafe_no_sandbox,
    }
    return _pack(bundle.task.family, json.dumps(check), python)


def unpack_outputs(archive: Path, folder: JobFolder) -> None:
    """Unpack what the station's `pack` wrote. Nothing but the job's outputs and progress is taken."""
    with tarfile.open(archive) as tar:
        names = (folder.outputs.name, folder.progress.name)
        members = [m for m in tar if m.isfile() and m.name.split("/")[0] in names and ".." not in m.name.split("/")]
        tar.extractall(folder.path, members, filter="data")


@functools.lru_cache(maxsize=32)
def _pack(family: str, check_json: str, python: str | None) -> Kit:
    check = json.loads(check_json)
    modules = check["modules"]
    registry = Registry(map(importlib.import_module, modules))
    wanted = {("task_family", family), *((kind, table["type"]) for kind, table in check["tables"].items())}
    roots = {entry.distribution for entry in registry.entries() if (entry.kind, entry.name) in wanted}
    shipped, pins = _closure({_CORE, *roots} - set(modules))
    plan = {"python": python, "version": "{}.{}".format(*sys.version_info), "uv": UV, "pins": sorted(pins)}
    plan["environment"] = digest(plan)[:16]
    files = {
        "__main__.py": (resources.files(__package__) / "remote/station.py").read_bytes(),
        "plan.json": json.dumps({**plan, "check": check}).encode(),
    }
    for distribution in shipped:
        info = f"site/{canonicalize_name(distribution.name).replace('-', '_')}-{distribution.version}.dist-info"
        files |= {
            f"{info}/{name}": (distribution.read_text(name) or "").encode() for name in ("METADATA", "entry_points.txt")
        }
        for package in _packages(distribution):
            files |= _sources(package)
    for module in modules:
        files |= _sources(module.partition(".")[0])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in sorted(files):  # With a ZipInfo there is no date, so equal files give an equal name.
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return Kit(f"{hashlib.sha256(buffer.getvalue()).hexdigest()[:16]}.pyz", buffer.getvalue())


def _closure(roots: set[str]) -> tuple[list[metadata.Distribution], set[str]]:
    """The distributions to ship, and pins at the versions here for all else that they need."""
    shipped, pins, seen = {}, set(), set()
    pending = [(name, "") for name in sorted(roots)]
    while pending:
        name, extra = pending.pop()
        if (name := canonicalize_name(name), extra) in seen:
            continue
        seen.add((name, extra))
        distribution = metadata.distribution(name)
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if (
            name == _CORE
            or distribution.entry_points.select(group=ENTRY_POINT_GROUP)
            or "dir_info" in source
            or "vcs_info" in source
        ):
            shipped[name] = distribution
        else:  # Without a local part such as +cpu, which no index has.
            pins.add(f"{name}=={distribution.version.partition('+')[0]}")
        for needed in map(Requirement, distribution.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                pending += [(needed.name, wanted) for wanted in ("", *needed.extras)]
    return list(shipped.values()), pins


def _packages(distribution: metadata.Distribution) -> set[str]:
    """An editable install lists no sources, so the entry points and the name are asked too."""
    listed = {file.parts[0].removesuffix(".py") for file in distribution.files or () if file.suffix == ".py"}
    named = {point.module.partition(".")[0] for point in distribution.entry_points}
    found = {name for name in listed | named if name.isidentifier() and not name.startswith("_")}
    return found or {distribution.name.replace("-", "_")}


def _sources(package: str) -> dict[str, bytes]:
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(f"cannot ship {package}, which does not import here")
    paths = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    return {
        f"site/{file.relative_to(path.parent).as_posix()}": file.read_bytes() for path in paths for file in _files(path)
    }


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    else:  # Hidden files stay here: one may be a .env.
        for child in path.iterdir():
            if not child.name.startswith((".", "__pycache__")):
                yield from _files(child)
