"""Weights stay on Tinker, so a checkpoint in the home is a small file that points to them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from trainwright import Checkpoint, Run, TrainwrightError

POINTER_FILE = "tinker.json"
DELETED_FILE = "deleted"
"""A file beside the pointer, which says that the weights are no longer on Tinker."""


def save_remote_paths(run: Run, step: int, paths: Mapping[str, str]) -> None:
    """Write a step's checkpoint in the home. `paths` says where Tinker stored the state and the sampler weights."""
    with run.saving(step) as folder:
        (folder / POINTER_FILE).write_text(json.dumps(paths, indent=1), "utf-8")


def remote_paths(folder: Path) -> dict[str, str]:
    """Return the paths on Tinker that a checkpoint's folder points to, under "state_path" and "sampler_path"."""
    pointer = json.loads((folder / POINTER_FILE).read_bytes())
    return {name: path for name, path in pointer.items() if name.endswith("_path")}


def remote_path(checkpoint: Checkpoint, kind: Literal["state", "sampler"]) -> str:
    """Return where Tinker has a checkpoint. Raises TrainwrightError if it was deleted."""
    if (checkpoint.path / DELETED_FILE).exists():
        advice = f"`trainwright tinker-checkpoints {checkpoint.run}` lists those that remain"
        raise TrainwrightError(f"the weights of {checkpoint.name} were deleted from Tinker. {advice}")
    return remote_paths(checkpoint.path)[f"{kind}_path"]
