"""An adapter as text, so that it travels in a bundle to any provider."""

import base64
from collections.abc import Mapping
from pathlib import Path

from trainwright.errors import InfrastructureFault


def pack_adapter(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    if not files:
        raise InfrastructureFault(f"the experiment's adapter is no longer in {folder}")
    return {path.relative_to(folder).as_posix(): base64.b64encode(path.read_bytes()).decode() for path in files}


def unpack_adapter(files: Mapping[str, str], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(content))
