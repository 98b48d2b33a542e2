"""An episode's record: all that a reward may depend on."""

import statistics
from typing import Any, Literal

from pydantic import Field

from trainwright.episodes.agent import Profile
from trainwright.interval import paired_interval
from trainwright.jobs.bundle import Result, Stored
from trainwright.jobs.job import JobSettings
from trainwright.probe.problem import Problem
from trainwright.settings.schema import RewardSettings
from trainwright.tasks.task import Model, Task

Status = Literal["completed", "job_failed", "invalid", "no_submission", "infra_failed", "over_budget", "unfinished"]


class Baseline(Stored):
    """An untrained model's score on each hidden item."""

    key: str
    model: Model
    task: str
    evaluator: dict[str, Any]
    scores: tuple[float, ...]
    hardware: str | None
    simulated: bool

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


class Experiment(Stored):
    """A job that the agent ran before its answer. Its result is of the dev split."""

    number: int
    job_hash: str
    settings: JobSettings
    key: str | None = None
    result: Result | None = None
    cached: bool = False


def tokens_charged(task: Task, settings: JobSettings, result: Result | None) -> int:
    """A job that fails or is abandoned is charged the most that it could have used, so neither is a way to save."""
    if result and result.fault and not result.fault.is_the_agents:
        return 0
    if result and result.trained:
        return result.trained.tokens
    return task.limits.most_tokens(settings.steps, settings.batch_size)


class Episode(Stored):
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
    """Why the agent's part ended."""
    turns: int = 0
    submissions: tuple[tuple[Problem, ...], ...] = ()
    """The problems of each attempt. One that passed has none."""
    settings: JobSettings | None = None
    job_hash: str | None = None
    experiments: tuple[Experiment, ...] = ()
    chosen: int | None = None
    """The number of the experiment that is its answer."""
    baselines: tuple[Baseline, ...] = ()
    result: Result | None = None
    cached: bool = False
    simulated: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    reward_settings: RewardSettings = RewardSettings()
    terms: dict[str, float] | None = None
    reward: float | None = None
    path: str = Field(default="", exclude=True)
    """The episode's folder. It is not stored, so that a home can be moved."""

    @property
    def attempts(self) -> int:
        return len(self.submissions)

    @property
    def passed(self) -> bool:
        return self.settings is not None

    @property
    def post(self) -> float | None:
        return self.result.mean if self.result else None

    @property
    def pre(self) -> float | None:
        chosen = self.settings.base_model if self.settings else None
        return next((baseline.mean for baseline in self.baselines if baseline.model.name == chosen), None)

    @property
    def best_pre(self) -> float | None:
        return self._best.mean if self._best else None

    @property
    def uplift(self) -> float | None:
        return None if self.post is None or self.best_pre is None else self.post - self.best_pre

    @property
    def uplift_ci(self) -> tuple[float, float] | None:
        if self.result and self.result.scores and self._best:
            return paired_interval(self.result.scores, self._best.scores)
        return None

    @property
    def train_seconds(self) -> float | None:
        return self.result.trained.seconds if self.result and self.result.trained else None

    @property
    def compute_tokens(self) -> int:
        """What its jobs took of the task's compute budget."""
        jobs = [(experiment.settings, experiment.result) for experiment in self.experiments]
        if self.settings and not self.chosen:
            jobs.append((self.settings, self.result))
        return sum(tokens_charged(self.task, *job) for job in jobs)

    @property
    def hardware_mismatch(self) -> bool:
        """Whether the job and the baseline behind its uplift were scored on different hardware."""
        return bool(self.result and self.result.scores and self._best and self._best.hardware != self.result.hardware)

    @property
    def _best(self) -> Baseline | None:
        return max(self.baselines, key=lambda baseline: baseline.mean, default=None)

    def summary(self) -> dict[str, Any]:
        """What `run --json` prints."""
        names = (
            "id status reward terms attempts pre post best_pre uplift uplift_ci cost_usd cached simulated path "
            "error stop_reason seed split run step train_seconds input_tokens output_tokens hardware_mismatch "
            "chosen compute_tokens"
        )
        trained = self.result.trained if self.result else None
        return {name: getattr(self, name) for name in names.split()} | {
            "task": self.task.name,
            "agent": self.agent.name,
            "model": self.agent.model,
            "scripted": self.agent.scripted,
            "base_model": self.settings.base_model if self.settings else None,
            "eval_items": self.task.eval_items,
            "train_tokens": trained.tokens if trained else None,
            "overlap": trained.overlap if trained else None,
            "sandbox": trained.sandbox if trained else None,
            "experiments": [
                {
                    **experiment.model_dump(include={"number", "job_hash", "cached"}),
                    "dev_score": result.mean if result else None,
                    "tokens": tokens_charged(self.task, experiment.settings, result),
                    "error": result.fault.message if result and result.fault else None,
                }
                for experiment in self.experiments
                for result in [experiment.result]
            ],
            "problems": [problem.model_dump() for problems in self.submissions[-1:] for problem in problems],
        }
