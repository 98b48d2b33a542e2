"""The ladder strategies that every fleet has."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from trainwright.scheduler.provider import Ladder


class Ordered(Ladder):
    """As written in the config."""

    name = "ordered"

    def order(self, rungs: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        return rungs


class CheapestPerJob(Ladder):
    """By the live price times the measured length of a job. A GPU that was never measured counts as average."""

    name = "cheapest_per_job"

    def order(self, rungs: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        usual = statistics.fmean([rung["seconds_per_job"] for rung in rungs if rung["seconds_per_job"]] or [1])
        return sorted(rungs, key=lambda rung: rung["usd_per_hour"] * (rung["seconds_per_job"] or usual))
