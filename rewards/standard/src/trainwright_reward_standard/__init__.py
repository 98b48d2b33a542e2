"""Trainwright's standard reward terms."""

from collections.abc import Callable

from trainwright import RewardTerm, hookimpl
from trainwright_reward_standard.terms import ComputeUsed, JobQuality, TrainSpeed, Validation

__all__ = ["ComputeUsed", "JobQuality", "TrainSpeed", "Validation"]


@hookimpl
def register_rewards(register: Callable[[type[RewardTerm]], None]) -> None:
    for term in (Validation, JobQuality, TrainSpeed, ComputeUsed):
        register(term)
