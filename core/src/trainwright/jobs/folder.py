"""The folder through which a provider and the runner talk."""

from pathlib import Path

from trainwright.disk import link_tree, write_atomically
from trainwright.jobs.bundle import Bundle, Fault, Progress, Result

TRAINING = "training"
METRICS, TRANSCRIPTS, DEV_TRANSCRIPTS = "metrics.jsonl", "hidden_eval.jsonl", "dev_eval.jsonl"
TRAINED_ON = "trained_on.json"
"""An experiment's tasks, as fingerprints."""


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.bundle = path / "bundle.json"
        self.progress = path / "progress.json"
        self.trained = path / "trained.json"
        self.scratch = path / "scratch"
        self.outputs = path / "outputs"
        """What a provider brings back: the files below."""
        self.log = self.outputs / "job.log"
        self.logs = self.outputs / "logs"
        self.metrics = self.outputs / METRICS
        self.transcripts = self.outputs / TRANSCRIPTS
        self.adapter = self.outputs / "adapter"
        self.result = self.outputs / "result.json"

    def prepare(self, bundle: Bundle) -> None:
        """Make the folder ready for `run_bundle`."""
        self.outputs.mkdir(parents=True, exist_ok=True)
        self.progress.unlink(missing_ok=True)
        write_atomically(self.bundle, bundle.model_dump_json())

    def read_progress(self) -> Progress:
        try:
            return Progress.model_validate_json(self.progress.read_bytes())
        except FileNotFoundError:
            return Progress(stage="starting")

    def collect(self, target: Path) -> Result:
        """Copy out an ended runner's files. There is a result even if it died without a word."""
        link_tree(self.outputs, target)
        if self.result.exists():
            return Result.model_validate_json(self.result.read_bytes())
        stage = self.read_progress().stage
        message = f"the job's process died while {stage}, without a result"
        return Result(fault=Fault(kind="unexplained" if stage == TRAINING else "infrastructure", message=message))
