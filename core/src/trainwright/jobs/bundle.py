"""What goes to the runner, and what comes back."""

import statistics
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from trainwright.jobs.job import Job
from trainwright.tasks.family import Split
from trainwright.tasks.task import Model, Task


class Stored(BaseModel):
    """Frozen data that is written to the home folder."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)


class Bundle(Stored):
    """All that is needed to run a job anywhere. Without a job it asks for a baseline."""

    task: Task
    model: Model
    items: tuple[dict[str, Any], ...]
    evaluator: dict[str, Any]
    job: Job | None = None
    trainer: dict[str, Any] | None = None
    seed: int = 0
    gpus: int = 1
    """The trainer's count, also for a baseline: it is scored on the same kind of machine as the jobs."""
    unsafe_no_sandbox: bool = False
    plugins: tuple[str, ...] = ()
    """Modules to load beside the installed plugins."""
    split: Split = "hidden"
    adapter_of: str | None = None
    """The key of an experiment that has trained this job. The job is then only scored."""
    adapter: dict[str, str] = {}
    """That experiment's files, in Base64. The worker adds them, so the queue does not store them."""

    @property
    def trains(self) -> bool:
        return self.job is not None and self.adapter_of is None


class Progress(Stored):
    """Where a job or an episode has got to."""

    stage: str
    step: int | None = None
    steps: int | None = None
    reward: float | None = None
    seconds_left: float | None = None


class Fault(Stored):
    """Why there is no score. The queue decides whose fault an `unexplained` crash is."""

    kind: Literal["job", "infrastructure", "unexplained", "episode_budget", "over_budget"]
    message: str

    @property
    def is_the_agents(self) -> bool:
        return self.kind in ("job", "episode_budget")


class Trained(Stored):
    """The training half of a result."""

    seconds: float
    tokens: int
    tool_errors: int = 0
    overlap: float = 0.0
    """The share of the evaluation's items that the job also trained on."""
    sandbox: tuple[str, ...] = ()


class Result(Stored):
    """Either a fault, or one score for each item."""

    fault: Fault | None = None
    scores: tuple[float, ...] | None = None
    trained: Trained | None = None
    hardware: str | None = None
    cost_usd: float | None = 0.0
    simulated: bool = False

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None
