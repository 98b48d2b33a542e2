"""The strict reward terms.

They use the lower end of the uplift's 95% interval in place of the uplift, and tokens in place of time. The agent
reads the text that `describe` returns.
"""

from pydantic import Field

from trainwright import Episode, RewardTerm, Table


class StrictValidation(RewardTerm):
    """Rewards passing validation in few attempts, but only if the job then completes."""

    name = "strict_validation"

    class Config(Table):
        decay: float = Field(default=0.9, ge=0, le=1)
        """Each attempt after the first multiplies the score by this factor."""

    def score(self, record: Episode) -> float:
        return float(self.config.decay ** (record.attempts - 1)) if record.status == "completed" else 0.0

    def describe(self, *, full: bool) -> str:
        if full:
            return f"{self.config.decay:g}^(attempts - 1) if the job completes, else 0."
        return "the job passes the checks in few attempts, and then runs to its end."


class StrictJobQuality(RewardTerm):
    """Rewards a mix of the hidden score and the lower bound of the uplift."""

    name = "strict_job_quality"

    class Config(Table):
        post_share: float = Field(default=0.25, ge=0, le=1)
        """The weight of the hidden score. The lower bound of the uplift gets the rest."""

    def score(self, record: Episode) -> float:
        if record.post is None or record.uplift_ci is None:
            return 0.0
        share: float = self.config.post_share
        uplift_low, _ = record.uplift_ci
        return share * record.post + (1 - share) * (1 + uplift_low) / 2

    def describe(self, *, full: bool) -> str:
        if full:
            return (
                f"{self.config.post_share:g} * post + {1 - self.config.post_share:g} * (1 + low) / 2, or 0 if the job "
                "fails. post is the hidden score. low is the lower end of the 95% interval of its gain over the "
                "best untrained model."
            )
        return "the hidden score, and as much of its gain over the best untrained model as is beyond doubt."


class StrictTokenCost(RewardTerm):
    """Rewards training on few tokens, in proportion to the lower bound of the uplift."""

    name = "strict_token_cost"

    class Config(Table):
        token_limit: int | None = Field(default=None, ge=1)
        """The number of trained tokens at which the term is 0.

        The default is the product of the task's `max_steps`, `max_batch_size` and `context_tokens`.
        """
        full_uplift: float = Field(default=0.1, gt=0)
        """The lower bound of the uplift from which spare tokens are paid in full."""

    def score(self, record: Episode) -> float:
        if record.uplift_ci is None or record.result is None or record.result.trained is None:
            return 0.0
        limits = record.task.limits
        limit = self.config.token_limit or limits.max_steps * limits.max_batch_size * limits.context_tokens
        spare_token_share = max(0.0, 1 - record.result.trained.tokens / limit)
        uplift_low, _ = record.uplift_ci
        uplift_credit = min(1.0, max(0.0, uplift_low / self.config.full_uplift))
        return float(spare_token_share * uplift_credit)

    def describe(self, *, full: bool) -> str:
        if full:
            limit = self.config.token_limit or "the most that the task's limits allow"
            return f"max(0, 1 - tokens trained / {limit}) * clip(low / {self.config.full_uplift:g}, 0, 1)."
        return "training uses few tokens. It counts only if the model clearly gains."
