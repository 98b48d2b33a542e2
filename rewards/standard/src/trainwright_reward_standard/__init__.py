"""The standard reward's terms. The 25/75 mix of `job_quality` is that of ai-trains-ai."""

from collections.abc import Callable

from pydantic import Field

from trainwright import Episode, RewardTerm, Table, hookimpl


class Validation(RewardTerm):
    name = "validation"

    class Config(Table):
        decay: float = Field(default=0.9, ge=0, le=1)

    def score(self, record: Episode) -> float:
        return float(self.config.decay ** (record.attempts - 1)) if record.passed else 0.0

    def describe(self, *, full: bool) -> str:
        if full:
            return f"{self.config.decay:g}^(attempts - 1), or 0 if no submission passes."
        return "a submission passes the checks" + (
            ", in as few attempts as possible." if self.config.decay < 1 else "."
        )


class JobQuality(RewardTerm):
    name = "job_quality"

    class Config(Table):
        post_share: float = Field(default=0.25, ge=0, le=1)
        uplift_scale: float = Field(default=1.0, gt=0)

    def score(self, record: Episode) -> float:
        if record.post is None or record.uplift is None:
            return 0.0
        share: float = self.config.post_share
        return share * record.post + (1 - share) * (1 + _clip(record.uplift / self.config.uplift_scale, -1)) / 2

    def describe(self, *, full: bool) -> str:
        if full:
            share, scale = self.config.post_share, self.config.uplift_scale
            return (
                f"{share:g} * post + {1 - share:g} * (1 + clip(uplift / {scale:g}, -1, 1)) / 2, or 0 if the job fails. "
                "post is the hidden score, and uplift is post less the best untrained model's score."
            )
        return "the trained model's hidden score, and its gain over the best untrained model. A failed job gets none."


class TrainSpeed(RewardTerm):
    """Paid in proportion to the gain, so that an instant job that learns nothing earns nothing."""

    name = "train_speed"

    class Config(Table):
        full_uplift: float = Field(default=0.1, gt=0)

    def score(self, record: Episode) -> float:
        if record.uplift is None or record.train_seconds is None:
            return 0.0
        spare = max(0.0, 1 - record.train_seconds / record.task.limits.train_seconds)
        return spare * _clip(record.uplift / self.config.full_uplift, 0)

    def describe(self, *, full: bool) -> str:
        if full:
            return f"max(0, 1 - training time / its limit) * clip(uplift / {self.config.full_uplift:g}, 0, 1)."
        return "training takes little time. It counts only if the model gains."


class ComputeUsed(RewardTerm):
    """Give it a negative weight."""

    name = "compute_used"

    def score(self, record: Episode) -> float:
        return _clip(record.compute_tokens / record.task.token_budget, 0)

    def describe(self, *, full: bool) -> str:
        return "the share of the compute budget that your jobs used. A job that fails or is abandoned counts in full."


def _clip(value: float, low: float) -> float:
    return min(1.0, max(low, value))


@hookimpl
def register_rewards(register: Callable[[type[RewardTerm]], None]) -> None:
    for term in (Validation, JobQuality, TrainSpeed, ComputeUsed):
        register(term)
