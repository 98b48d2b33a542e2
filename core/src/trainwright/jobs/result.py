"""What comes back from a request: its progress while it runs, and then its result."""

import re
import statistics
from typing import Literal

from pydantic import Field

from trainwright.stored import Stored

_DEPENDS_ON_THE_MACHINE = re.compile(r"ran past its limit|no reply within|crashed twice|memory", re.IGNORECASE)
"""Stored faults and those of other providers have only a message, so the message is what tells."""


class Progress(Stored):
    """How far a job or an episode has come. Here, `stage` is an activity such as "training" or "evaluating"."""

    stage: str
    step: int | None = None
    steps: int | None = None
    reward: float | None = None
    loss: float | None = Field(default=None, exclude_if=lambda loss: loss is None)
    """The loss of a supervised step. That step's `reward` is `exp(-loss)`."""
    seconds_left: float | None = None
    warning: str | None = Field(default=None, exclude_if=lambda warning: warning is None)
    """Something that the user should hear at once, such as that the job will not finish in time."""


class Fault(Stored):
    """Why a request failed.

    An `unexplained` crash is tried again, and counts as the job's fault if it recurs. `episode_budget` means that the
    episode's own cap was reached, and `over_budget` means that the cap of the run or the home was.
    """

    kind: Literal["job", "infrastructure", "unexplained", "episode_budget", "over_budget"]
    message: str

    @property
    def is_the_agents(self) -> bool:
        """Whether the fault counts against the agent."""
        return self.kind in ("job", "episode_budget")

    @property
    def must_recur(self) -> bool:
        """Whether the job would fail in the same way on any machine, so that the failure can be reused."""
        return self.kind == "job" and not _DEPENDS_ON_THE_MACHINE.search(self.message)


class Trained(Stored):
    """The facts about a training that finished."""

    seconds: float
    tokens: int
    tool_errors: int = 0
    overlap: float | None = 0.0
    """The share of the evaluation's items that the job also trained on, or None if that is not known."""
    sandbox: tuple[str, ...] = ()
    """The layers of confinement under which the agent's code ran."""
    weights: str | None = None
    """A hash of the saved weights. A simulated job has none."""


class Result(Stored):
    """The outcome of a request. Unless there is a `fault`, it has one score for each item that was evaluated.

    If training finished and only the evaluation failed, the result has both `trained` and `fault`.
    """

    fault: Fault | None = None
    scores: tuple[float, ...] | None = None
    trained: Trained | None = None
    hardware: str | None = None
    eval_seconds: float | None = Field(default=None, exclude_if=lambda seconds: seconds is None)
    """How long the model took to answer the items once it was loaded, if that is known."""
    cost_usd: float | None = 0.0
    """What the provider charged, or None if that is not known."""
    simulated: bool = False

    @property
    def mean(self) -> float | None:
        """The mean score, or None if there are no scores."""
        return statistics.fmean(self.scores) if self.scores else None
