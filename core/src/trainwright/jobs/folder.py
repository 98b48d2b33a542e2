"""The folder through which a provider and the runner communicate."""

from pathlib import Path

from trainwright.disk import link_tree, write_atomically
from trainwright.jobs.blame import crash
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.result import Fault, Progress, Result

TRAINING = "training"
"""The `Progress.stage` during which a crash may be the job's own fault."""

ADAPTER = "adapter"
CHECKPOINT = "checkpoint.tar"
LOG = "job.log"
METRICS = "metrics.jsonl"
RESULT = "result.json"
TRANSCRIPTS = "hidden_eval.jsonl"
DEV_TRANSCRIPTS = "dev_eval.jsonl"
TRAINED = "trained.json"
"""A `Trained` record, which is written once the weights are saved."""
TRAINED_ON = "trained_on.json"
"""The fingerprints of the items that a job trained on."""


class JobFolder:
    """The paths inside one request's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bundle = path / "bundle.json"
        self.weights = path / "weights"
        """The weights to evaluate, if they were trained by an earlier request."""
        self.progress = path / "progress.json"
        self.trained = path / TRAINED
        """Exists once training has finished. A runner that is started again in this folder does not train again."""
        self.checkpoints = path / "checkpoints"
        """The folder of `checkpoint`. A provider may make it a link to `Bundle.checkpoint_folder`."""
        self.checkpoint = self.checkpoints / CHECKPOINT
        """The latest checkpoint, which is replaced atomically. A runner that finds one resumes from it."""
        self.scratch = path / "scratch"
        self.outputs = path / "outputs"
        """The folder that a provider brings back. The paths below are inside it."""
        self.log = self.outputs / LOG
        self.logs = self.outputs / "logs"
        self.metrics = self.outputs / METRICS
        self.transcripts = self.outputs / TRANSCRIPTS
        self.adapter = self.outputs / ADAPTER
        self.result = self.outputs / RESULT

    def prepare(self, bundle: Bundle) -> None:
        """Make the folder ready for `run_bundle`."""
        self.outputs.mkdir(parents=True, exist_ok=True)
        self.progress.unlink(missing_ok=True)
        if bundle.weights_folder:
            link_tree(bundle.weights_folder, self.weights)
        write_atomically(self.bundle, bundle.model_dump_json())

    def read_progress(self) -> Progress:
        """Return the runner's latest progress."""
        try:
            return Progress.model_validate_json(self.progress.read_bytes())
        except FileNotFoundError:
            return Progress(stage="starting")

    def collect(self, target: Path) -> Result:
        """Put a finished runner's outputs into `target`. A runner that crashed gives a result with a fault."""
        link_tree(self.outputs, target)
        if self.result.exists():
            return Result.model_validate_json(self.result.read_bytes())
        progress = self.read_progress()
        message = f"the job's process died while {progress.stage}, without a result"
        if progress.stage != TRAINING:
            return Result(fault=Fault(kind="infrastructure", message=message))
        steps_are_done = progress.step is not None and progress.step == progress.steps
        return Result(fault=crash(message, self.path, steps_are_done=steps_are_done))
