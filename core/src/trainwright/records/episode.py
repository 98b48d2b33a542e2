"""The record of an episode. It holds everything that a reward may depend on."""

import statistics
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from trainwright.config.schema import RewardSettings
from trainwright.errors import TrainwrightError
from trainwright.interval import adjusted_wald_interval, paired_interval
from trainwright.jobs.folder import ADAPTER
from trainwright.jobs.problem import Problem
from trainwright.jobs.result import Result
from trainwright.jobs.settings import JobSettings
from trainwright.jobs.weights import hash_weights
from trainwright.stored import Stored
from trainwright.tasks.task import Model, Task

Status = Literal["completed", "job_failed", "invalid", "no_submission", "infra_failed", "over_budget", "unfinished"]
"""How an episode ended. The last three are not the agent's doing, and give no reward."""

_SUMMARY_ATTRIBUTES = (
    "id status reward terms attempts pre post best_pre uplift uplift_ci cost_usd cached simulated path "
    "error stop_reason seed split run step train_seconds input_tokens output_tokens hardware_mismatch "
    "simulated_usd chosen compute_tokens weights hidden_items_exposed"
)


class Profile(Stored):
    """Describes an agent: how its episodes are labelled, and how it is prompted. A policy has it as `profile`."""

    name: str
    model: str | None = None
    scripted: bool = False
    """Whether the agent is a program that follows a script, and not a model."""
    dialect: Literal["native", "compact"] = "native"
    brief: bool = False
    """Whether to give the agent a prompt of a few lines, because it is too small for the whole instructions."""
    workspace: Literal["blank", "starter"] = "blank"
    """The files that the agent starts with, unless `episode.workspace` says otherwise."""
    interface: Literal["files", "hyperparameters"] = Field(default="files", exclude_if=lambda name: name == "files")
    """Whether the agent edits files, or is shown the task's facts and submits `Hyperparameters` in one call."""
    max_turns: int | None = None
    ends_when_cut: bool = False
    """Whether a reply that reaches the token limit ends the agent's work. Otherwise it is asked to continue."""
    external: bool = Field(default=False, exclude_if=lambda external: not external)
    """Whether the agent is a program that calls the tools by itself, at a cost that is unknown.

    Its policy has `async play(session, call)`, which is used in place of `act`. `call(name, arguments)` takes one turn
    and returns the tool's reply. `play` returns a stop reason if the program leaves, and is cancelled if the agent's
    work ends first. The policy may also have `max_seconds`, which is a time limit of its own.
    """
    detached: bool = Field(default=False, exclude_if=lambda detached: not detached)
    """Whether an external agent was started by someone else, and may end this process at any time.

    It can edit files while the baselines are scored. Its submitted job outlives the process, and a worker finishes it.
    """


class Baseline(Stored):
    """An untrained model's score on each item of a split."""

    key: str
    model: Model
    task: str
    evaluator: dict[str, Any]
    scores: tuple[float, ...]
    hardware: str | None
    simulated: bool
    warning: str | None = Field(default=None, exclude_if=lambda warning: warning is None)
    """What went wrong in nearly all the rollouts, with one transcript, if anything did."""

    @property
    def mean(self) -> float:
        """The mean score."""
        return statistics.fmean(self.scores)


class Experiment(Stored):
    """A job that the agent ran before it submitted. Its result has the scores on the dev split."""

    number: int
    job_hash: str
    settings: JobSettings
    key: str | None = None
    """The key of the job's train request."""
    result: Result | None = None
    cached: bool = False


def tokens_charged(task: Task, settings: JobSettings, result: Result | None) -> int:
    """Return what a job takes from the task's compute budget.

    A job that fails or is abandoned is charged the most that it could have used, so that neither saves anything.
    """
    if result and result.fault and not result.fault.is_the_agents:
        return 0
    if result and result.trained:
        return result.trained.tokens
    return settings.most_tokens(task.limits)


class Episode(Stored):
    """One attempt of an agent at a task, with its job, its scores and its reward."""

    id: str
    started: str
    task: Task
    agent: Profile
    seed: int
    split: Literal["hidden", "test"] = "hidden"
    run: str | None = None
    step: int | None = None
    status: Status = "unfinished"
    error: str | None = None
    stop_reason: str | None = None
    """Why the agent's work ended."""
    turns: int = 0
    submissions: tuple[tuple[Problem, ...], ...] = ()
    """The problems of each attempt to submit. The attempt that passed has none."""
    settings: JobSettings | None = None
    """The settings of the submitted job."""
    job_hash: str | None = None
    experiments: tuple[Experiment, ...] = ()
    chosen: int | None = None
    """The number of the experiment that the agent submitted, if it submitted one."""
    baselines: tuple[Baseline, ...] = ()
    result: Result | None = None
    cached: bool = False
    """Whether the job had already been trained for another episode."""
    simulated: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    simulated_usd: float = Field(default=0.0, exclude_if=lambda usd: not usd)
    """The part of `cost_usd` that is simulated. A real agent's turns cost real dollars even if its jobs do not."""
    reward_settings: RewardSettings = RewardSettings()
    terms: dict[str, float] | None = None
    reward: float | None = None
    widened_interval: bool = False
    """Whether `uplift_ci` allows for rare changes. It is False in records that were reported before it did."""
    hidden_items_exposed: bool = Field(default=False, exclude_if=lambda exposed: not exposed)
    """Whether the agent was a program that could have read the hidden items. It does not say that the agent did."""
    path: str = Field(default="", exclude=True)
    """The episode's folder. It is not stored, so that a home can be moved."""

    @property
    def attempts(self) -> int:
        """How often the agent tried to submit."""
        return len(self.submissions)

    @property
    def passed(self) -> bool:
        """Whether the agent submitted a valid job."""
        return self.settings is not None

    @property
    def post(self) -> float | None:
        """The trained model's mean score."""
        return self.result.mean if self.result else None

    @property
    def pre(self) -> float | None:
        """The mean score of the job's base model before training."""
        base_model = self.settings.base_model if self.settings else None
        return next((baseline.mean for baseline in self.baselines if baseline.model.name == base_model), None)

    @property
    def best_pre(self) -> float | None:
        """The highest mean score of any untrained model that the task allows."""
        return self._best_baseline.mean if self._best_baseline else None

    @property
    def uplift(self) -> float | None:
        """`post` minus `best_pre`, so that choosing a weak base model earns nothing."""
        return None if self.post is None or self.best_pre is None else self.post - self.best_pre

    @property
    def uplift_ci(self) -> tuple[float, float] | None:
        """A 95% interval for the uplift, paired by item."""
        if self.result and self.result.scores and self._best_baseline:
            interval = paired_interval if self.widened_interval else adjusted_wald_interval
            return interval(self.result.scores, self._best_baseline.scores)
        return None

    @property
    def train_seconds(self) -> float | None:
        """How long the job trained."""
        return self.result.trained.seconds if self.result and self.result.trained else None

    @property
    def compute_tokens(self) -> int:
        """What the episode's jobs took from the task's compute budget."""
        jobs = [(experiment.settings, experiment.result) for experiment in self.experiments]
        if self.settings and not self.chosen:
            jobs.append((self.settings, self.result))
        return sum(tokens_charged(self.task, settings, result) for settings, result in jobs)

    @property
    def hardware_mismatch(self) -> bool:
        """Whether the job and the baseline that its uplift is measured from were scored on different hardware."""
        if not (self.result and self.result.scores and self._best_baseline):
            return False
        return self._best_baseline.hardware != self.result.hardware

    @property
    def weights(self) -> Literal["stored", "missing"] | None:
        """Whether the trained weights are still in the episode's folder, or None if the episode never had any."""
        if self.status != "completed" or self.simulated or not self.path:
            return None
        return "stored" if any(Path(self.path, ADAPTER).glob("*")) else "missing"

    def weights_folder(self) -> Path:
        """Return the folder of the trained weights. Raises TrainwrightError unless they are the scored ones."""
        if self.weights is None:
            reason = "its job was simulated" if self.simulated else f"it is {self.status}, and has no trained weights"
            raise TrainwrightError(f"{self.id} has no model: {reason}")
        folder, trained = Path(self.path, ADAPTER), self.result.trained if self.result else None
        if self.weights == "missing" or (trained and trained.weights and trained.weights != hash_weights(folder)):
            raise TrainwrightError(
                f"{self.id} has no model: its weights in {folder} have been deleted or changed since they were scored. "
                f"`trainwright retry {self.id}` trains its job again, as a new episode"
            )
        return folder

    @property
    def _best_baseline(self) -> Baseline | None:
        return max(self.baselines, key=lambda baseline: baseline.mean, default=None)

    def summary(self) -> dict[str, Any]:
        """Return the JSON object that `trainwright run --json` prints."""
        trained = self.result.trained if self.result else None
        last_problems = self.submissions[-1] if self.submissions else ()
        return {name: getattr(self, name) for name in _SUMMARY_ATTRIBUTES.split()} | {
            "task": self.task.name,
            "agent": self.agent.name,
            "model": self.agent.model,
            "scripted": self.agent.scripted,
            "base_model": self.settings.base_model if self.settings else None,
            "eval_items": len(self.baselines[0].scores) if self.baselines else self.task.eval_items,
            "train_tokens": trained.tokens if trained else None,
            "overlap": trained.overlap if trained else None,
            "sandbox": trained.sandbox if trained else None,
            "experiments": [self._summarise_experiment(experiment) for experiment in self.experiments],
            "problems": [problem.model_dump() for problem in last_problems],
        }

    def _summarise_experiment(self, experiment: Experiment) -> dict[str, Any]:
        result = experiment.result
        return {
            **experiment.model_dump(include={"number", "job_hash", "cached"}),
            "dev_score": result.mean if result else None,
            "tokens": tokens_charged(self.task, experiment.settings, result),
            "error": result.fault.message if result and result.fault else None,
        }
