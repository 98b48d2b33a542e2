"""The standard reward terms.

`post` is the trained model's hidden score, and `uplift` is its gain over the best untrained model. The agent reads
the text that `describe` returns.
"""

from pydantic import Field

from trainwright import Episode, RewardTerm, Table


class Validation(RewardTerm):
    """Rewards a submission that passes validation, and pays less for each extra attempt."""

    name = "validation"

    class Config(Table):
        decay: float = Field(default=0.9, ge=0, le=1)
        """Each attempt after the first multiplies the score by this factor."""

    def score(self, record: Episode) -> float:
        return float(self.config.decay ** (record.attempts - 1)) if record.passed else 0.0

    def describe(self, *, full: bool) -> str:
        if full:
            return f"{self.config.decay:g}^(attempts - 1), or 0 if no submission passes."
        if self.config.decay < 1:
            return "a submission passes the checks, in as few attempts as possible."
        return "a submission passes the checks."


class JobQuality(RewardTerm):
    """Rewards a mix of the hidden score and the uplift. The default 25/75 mix comes from ai-trains-ai."""

    name = "job_quality"

    class Config(Table):
        post_share: float = Field(default=0.25, ge=0, le=1)
        """The share of the term that pays for the trained model's score. The rest pays for the uplift."""
        uplift_scale: float = Field(default=1.0, gt=0)
        """The uplift that earns the whole of the uplift's share."""

    def score(self, record: Episode) -> float:
        if record.post is None or record.uplift is None:
            return 0.0
        share: float = self.config.post_share
        scaled_uplift = _clip(record.uplift / self.config.uplift_scale, -1.0, 1.0)
        return share * record.post + (1 - share) * (1 + scaled_uplift) / 2

    def describe(self, *, full: bool) -> str:
        if full:
            share, scale = self.config.post_share, self.config.uplift_scale
            return (
                f"{share:g} * post + {1 - share:g} * (1 + clip(uplift / {scale:g}, -1, 1)) / 2, or 0 if the job fails. "
                "post is the hidden score, and uplift is post less the best untrained model's score."
            )
        return "the trained model's hidden score, and its gain over the best untrained model. A failed job gets none."


class TrainSpeed(RewardTerm):
    """Rewards unused training time in proportion to the uplift, so a quick job that learns nothing earns nothing."""

    name = "train_speed"

    class Config(Table):
        full_uplift: float = Field(default=0.1, gt=0)
        """The uplift from which spare time is paid in full."""

    def score(self, record: Episode) -> float:
        if record.uplift is None or record.train_seconds is None:
            return 0.0
        spare_time_share = max(0.0, 1 - record.train_seconds / record.task.limits.train_seconds)
        return spare_time_share * _clip(record.uplift / self.config.full_uplift, 0.0, 1.0)

    def describe(self, *, full: bool) -> str:
        if full:
            return f"max(0, 1 - training time / its limit) * clip(uplift / {self.config.full_uplift:g}, 0, 1)."
        return "training takes little time. It counts only if the model gains."


class ComputeUsed(RewardTerm):
    """Measures the share of the compute budget that was used. This is a cost, so give it a negative weight."""

    name = "compute_used"

    def score(self, record: Episode) -> float:
        return _clip(record.compute_tokens / record.task.token_budget, 0.0, 1.0)

    def describe(self, *, full: bool) -> str:
        return "the share of the compute budget that your jobs used. A job that fails or is abandoned counts in full."


def _clip(value: float, low: float, high: float) -> float:
    return min(high, max(low, value))
