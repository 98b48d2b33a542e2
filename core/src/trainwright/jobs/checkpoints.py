"""The checkpoint from which an interrupted training resumes.

A checkpoint is one tar file, so that it can be replaced atomically and sent to another machine in one piece. It holds
the trainer's own files, and the history of the steps that led to them.
"""

import contextlib
import io
import json
import tarfile
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trainwright.jobs.folder import ADAPTER, CHECKPOINT, METRICS, TRAINED_ON, JobFolder
from trainwright.json_lines import read_json_lines, write_json_lines
from trainwright.stored import Stored

SECONDS_BETWEEN_CHECKPOINTS = 60.0
_HISTORY = "history.json"
_TRAINER_FILES = "trainer"


class TrainingHistory(Stored):
    """What a training had done when a checkpoint was saved."""

    finished_stages: int = 0
    metrics: tuple[dict[str, Any], ...] = ()
    """The lines of metrics.jsonl."""
    trained_on: tuple[str, ...] = ()
    """The fingerprints of the items that were trained on."""

    def steps_of(self, stage: int) -> int:
        """Return how many steps a stage has finished. Stages count from 0."""
        return sum(line.get("stage", 1) == stage + 1 for line in self.metrics)

    def seconds_before(self, stage: int) -> float:
        """Return how long the stages before this one took."""
        return max((line["seconds"] for line in self.metrics if line.get("stage", 1) <= stage), default=0.0)

    @property
    def seconds(self) -> float:
        """How long all the finished steps took."""
        return max((line["seconds"] for line in self.metrics), default=0.0)


class JobCheckpoints:
    """Saves and restores the checkpoint of the job in one folder. Trainers reach it through `Training`."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._saved_at = time.monotonic()
        self.history = TrainingHistory()
        """The history of the checkpoint that was restored."""
        self.restored: Path | None = None
        """The folder with the trainer's files of that checkpoint."""

    def restore(self) -> None:
        """Unpack the checkpoint, and put its metrics back. If there is none that can be read, training starts anew."""
        target = self._folder.scratch / "checkpoint"
        try:
            with tarfile.open(self._folder.checkpoints / CHECKPOINT) as archive:
                archive.extractall(target, filter="data")
            self.history = TrainingHistory.model_validate_json((target / _HISTORY).read_bytes())
        except FileNotFoundError:
            return
        except (tarfile.TarError, ValueError) as error:
            print(f"the checkpoint is damaged, so training starts from the beginning: {error}", flush=True)
            return
        self.restored = target / _TRAINER_FILES
        write_json_lines(self._folder.metrics, self.history.metrics)
        print(f"resuming after {len(self.history.metrics)} steps", flush=True)

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last checkpoint."""
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS

    @contextlib.contextmanager
    def saving(self, finished_stages: int, trained_on: Collection[str]) -> Iterator[Path]:
        """Yield an empty folder for the trainer's files, and then make it the checkpoint."""
        with tempfile.TemporaryDirectory(dir=self._folder.scratch) as files:
            yield Path(files)
            metrics = tuple(read_json_lines(self._folder.metrics))
            history = TrainingHistory(finished_stages=finished_stages, metrics=metrics, trained_on=tuple(trained_on))
            _write_checkpoint(self._folder.checkpoints, Path(files), history)
        self._saved_at = time.monotonic()


def checkpointed_steps(folder: Path) -> int:
    """Return the number of steps that the checkpoint in a folder holds, or 0 if there is none that can be read."""
    with contextlib.suppress(OSError, KeyError, tarfile.TarError, ValueError), tarfile.open(folder / CHECKPOINT) as tar:
        if history := tar.extractfile(_HISTORY):
            return len(TrainingHistory.model_validate_json(history.read()).metrics)
    return 0


def checkpoint_from_outputs(outputs: Path, finished_stages: int, folder: Path) -> None:
    """Turn the outputs of a finished job into the checkpoint of a longer job that begins with the same stages."""
    history = TrainingHistory(
        finished_stages=finished_stages,
        metrics=tuple({"stage": 1, **line} for line in read_json_lines(outputs / METRICS)),
        trained_on=json.loads((outputs / TRAINED_ON).read_bytes()),
    )
    _write_checkpoint(folder, outputs / ADAPTER, history)


def _write_checkpoint(folder: Path, trainer_files: Path, history: TrainingHistory) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    content = history.model_dump_json().encode()
    entry = tarfile.TarInfo(_HISTORY)
    entry.size = len(content)
    draft = folder / f"{CHECKPOINT}.partial"
    with tarfile.open(draft, "w", dereference=True) as archive:
        archive.add(trainer_files, _TRAINER_FILES)
        archive.addfile(entry, io.BytesIO(content))  # It comes last, so that a file that was cut short lacks it.
    draft.replace(folder / CHECKPOINT)
