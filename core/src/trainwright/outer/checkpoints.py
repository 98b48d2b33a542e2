"""Finds a run's checkpoints by the names that people give them."""

from dataclasses import dataclass
from pathlib import Path

from trainwright.errors import TrainwrightError
from trainwright.store.runs import Runs


@dataclass(frozen=True)
class Checkpoint:
    """The agent after a step of a run. Step 0 is the agent before any update."""

    run: str
    step: int
    path: Path

    @property
    def name(self) -> str:
        """The checkpoint's name, `RUN:STEP`."""
        return f"{self.run}:{self.step}"


def checkpoint_at(runs: Runs, run: str, step: int) -> Checkpoint:
    """Return the checkpoint of a step, with the path at which it is stored or would be written."""
    recorded_path = next((found.checkpoint for found in runs.steps(run) if found.step == step), None)
    return Checkpoint(run, step, runs.folder / run / (recorded_path or f"checkpoints/step-{step:04d}"))


def find_checkpoint(runs: Runs, name: str) -> Checkpoint:
    """Return the checkpoint that is named by `RUN:STEP`, by `RUN` for a run's last step, or by its path."""
    path = Path(name).expanduser()
    if "/" in name and path.exists():
        return _find_by_path(runs, path.resolve())
    part, colon, number = name.partition(":")
    run = runs.find(part)
    last_step = runs.count_steps(run)
    if colon and not (number.isdecimal() and len(number) < 10 and int(number) <= last_step):
        raise TrainwrightError(f"{run} has the steps 0 to {last_step}, not {number!r}")
    checkpoint = checkpoint_at(runs, run, int(number) if colon else last_step)
    if not checkpoint.path.exists():
        raise TrainwrightError(f"{run} has no checkpoint of step {checkpoint.step}")
    return checkpoint


def _find_by_path(runs: Runs, path: Path) -> Checkpoint:
    for run in runs.matching():
        if path == runs.folder / run:
            return find_checkpoint(runs, run)
        if path.is_relative_to(runs.folder / run):
            for step in range(runs.count_steps(run) + 1):
                checkpoint = checkpoint_at(runs, run, step)
                if checkpoint.path == path:
                    return checkpoint
    raise TrainwrightError(f"{path} is not a checkpoint of the home {runs.folder.parent}: name its home with --home")
