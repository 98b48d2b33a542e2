"""A bundle: the form in which a request travels to the machine that runs it."""

import base64
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from trainwright.jobs.job import Job
from trainwright.jobs.weights import weight_files
from trainwright.stored import Stored
from trainwright.tasks.family import Split
from trainwright.tasks.task import Model, Task

_LEAST_REPORTED_SHARE = 0.92
"""A card that is sold as 24 GB reports 22.5 to 24 GiB."""


class Bundle(Stored):
    """Everything that `run_bundle` needs in order to serve a request on any machine.

    | The bundle has          | The runner                                        |
    |-------------------------|---------------------------------------------------|
    | a job and no items      | trains                                            |
    | a job and items         | trains, and then evaluates the new weights        |
    | `adapter_of` and items  | evaluates weights that were trained earlier       |
    | only items              | evaluates the untrained model, to give a baseline |
    """

    task: Task
    model: Model
    items: tuple[dict[str, Any], ...]
    evaluator: dict[str, Any]
    """The evaluator's config table, with its name under "type"."""
    job: Job | None = None
    trainer: dict[str, Any] | None = None
    """The inner trainer's config table, with its name under "type"."""
    seed: int = 0
    gpus: int = 1
    """The number of GPUs that the trainer needs. Evaluations ask for as many, so all scores share a kind of machine."""
    gpu_memory_gb: float = Field(default=0, exclude_if=lambda gigabytes: not gigabytes)
    """The memory that the trainer needs on each GPU for this job. Providers use `least_gpu_memory_gb`."""
    unsafe_no_sandbox: bool = False
    plugins: tuple[str, ...] = ()
    """The modules to load in addition to the installed plugins."""
    split: Split = "hidden"
    adapter_of: str | None = None
    """The key of the train request whose weights are evaluated. `job` and `seed` then only describe those weights."""
    weights_folder: Path | None = Field(default=None, exclude=True)
    """Where the home keeps those weights. `JobFolder.prepare` puts them beside the bundle. This is not serialised."""
    checkpoint_folder: Path | None = Field(default=None, exclude=True)
    """Where the home keeps the checkpoint of this training between attempts. This is not serialised.

    A provider may copy the folder to and from `JobFolder.checkpoints`. If it does not, each attempt starts anew.
    """
    adapter: dict[str, str] = {}
    """The files of those weights in Base64, for a provider that does not transfer weights itself."""

    @property
    def trains(self) -> bool:
        """Whether the runner will train."""
        return self.job is not None and self.adapter_of is None

    @property
    def least_gpu_memory_gb(self) -> float:
        """The memory of the smallest GPU that suits both the task and this job."""
        return max(self.task.limits.gpu_memory_gb, self.gpu_memory_gb)

    def with_inline_weights(self) -> Self:
        """Return a copy whose JSON holds the files of `weights_folder`, for a transport that carries only the JSON."""
        if self.weights_folder is None:
            return self
        files = weight_files(self.weights_folder)
        adapter = {name: base64.b64encode(path.read_bytes()).decode() for name, path in files.items()}
        return self.model_copy(update={"adapter": adapter, "weights_folder": None})


def gpu_is_large_enough(reported_gb: float, needed_gb: float) -> bool:
    """Return whether a GPU that reports this much memory is one of `needed_gb` or more."""
    return reported_gb >= needed_gb * _LEAST_REPORTED_SHARE


def evaluation_bundle(training: Bundle, train_key: str) -> Bundle:
    """Return the bundle that evaluates a finished training's weights on the same items."""
    return training.model_copy(update={"adapter_of": train_key, "trainer": None, "gpu_memory_gb": 0})


def write_inline_weights(bundle: Bundle, folder: Path) -> None:
    """Write the files of `bundle.adapter` into a folder."""
    for name, content in bundle.adapter.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(content))
