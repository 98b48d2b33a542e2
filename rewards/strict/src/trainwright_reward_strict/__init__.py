"""Reward terms that pay only for statistically clear gains, and do not depend on which GPU ran the job."""

from collections.abc import Callable

from trainwright import RewardTerm, hookimpl
from trainwright_reward_strict.terms import StrictJobQuality, StrictTokenCost, StrictValidation

__all__ = ["StrictJobQuality", "StrictTokenCost", "StrictValidation"]


@hookimpl
def register_rewards(register: Callable[[type[RewardTerm]], None]) -> None:
    for term in (StrictValidation, StrictJobQuality, StrictTokenCost):
        register(term)
