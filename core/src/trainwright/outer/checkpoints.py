"""Finds runs and their checkpoints by the names that people give them."""

from dataclasses import dataclass
from pathlib import Path

from trainwright.errors import TrainwrightError
from trainwright.store.records import Runs


@dataclass(frozen=True)
class Checkpoint:
    """The agent after a step of a run. Step 0 is the agent before any update."""

    run: str
    step: int
    path: Path

    @property
    def name(self) -> str:
        return f"{self.run}:{self.step}"


def checkpoint_at(runs: Runs, run: str, step: int) -> Checkpoint:
    """Where that step's checkpoint is, or would be written."""
    recorded = next((found.checkpoint for found in runs.steps(run) if found.step == step), None)
    return Checkpoint(run, step, runs.folder / run / (recorded or f"checkpoints/step-{step:04d}"))


def find_run(runs: Runs, part: str) -> str:
    """The one run whose id contains `part`, or the newest for "latest"."""
    found = runs.matching()[-1:] if part == "latest" else runs.matching(part)
    if part == "latest" and not found:
        raise TrainwrightError("this home has no training run yet: `trainwright train` makes one")
    if len(found) != 1:
        raise TrainwrightError(f"{len(found)} runs match {part!r}; `trainwright runs` lists them")
    return found[0]


def find_checkpoint(runs: Runs, name: str) -> Checkpoint:
    """By `RUN:STEP`, by `RUN` for its last step, or by the checkpoint's path."""
    if (path := Path(name).expanduser()).exists() and "/" in name:
        return _by_path(runs, path.resolve())
    part, colon, number = name.partition(":")
    last = runs.count_steps(run := find_run(runs, part))
    if colon and not (number.isdecimal() and len(number) < 10 and int(number) <= last):
        raise TrainwrightError(f"{run} has the steps 0 to {last}, not {number!r}")
    found = checkpoint_at(runs, run, int(number) if colon else last)
    if not found.path.exists():
        raise TrainwrightError(f"{run} has no checkpoint of step {found.step}")
    return found


def _by_path(runs: Runs, path: Path) -> Checkpoint:
    for run in runs.matching():
        if path.is_relative_to(runs.folder / run):
            if path == runs.folder / run:
                return find_checkpoint(runs, run)
            for step in range(runs.count_steps(run) + 1):
                if (found := checkpoint_at(runs, run, step)).path == path:
                    return found
    raise TrainwrightError(f"{path} is not a checkpoint of the home {runs.folder.parent}: name its home with --home")
