"""The built-in strategies that decide which rung of the ladder is tried first."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from trainwright import Ladder


class Ordered(Ladder):
    """Tries the rungs in the order in which the config lists them."""

    name = "ordered"

    def order(self, rungs: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        return rungs


class CheapestPerJob(Ladder):
    """Sorts the rungs by their current price times the measured duration of a job.

    A rung that has never been measured is assumed to take the mean duration of the others.
    """

    name = "cheapest_per_job"

    def order(self, rungs: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        measured = [rung["seconds_per_job"] for rung in rungs if rung["seconds_per_job"]]
        mean_seconds = statistics.fmean(measured) if measured else 1
        return sorted(rungs, key=lambda rung: rung["usd_per_hour"] * (rung["seconds_per_job"] or mean_seconds))
