"""What a home's earlier work says about the time and the cost of a run."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from trainwright.config.schema import Settings
from trainwright.outer.range import Range
from trainwright.outer.traits import OuterTrainerTraits
from trainwright.store.home import Home
from trainwright.tasks.task import Task

_RECENT_EPISODES = 2000
_FEWEST_EPISODES_FOR_A_SHARE = 8


class History:
    """Each method returns None if the home has not measured that quantity."""

    def __init__(self, home: Home, settings: Settings, trainer: OuterTrainerTraits, *, simulated: bool) -> None:
        self._home = home
        self._simulated = simulated
        recent = home.episodes.matching(limit=_RECENT_EPISODES)
        self._episodes = [
            episode for episode in recent if episode.simulated == simulated and episode.reward is not None
        ]

        def agent_keys(outer: Mapping[str, Any]) -> dict[str, Any]:
            names = {"type", *trainer.Config.model_fields} - {*trainer.smoke, *trainer.free_on_resume}
            return {name: outer.get(name) for name in names}

        wanted = agent_keys(settings.outer.model_dump(mode="json"))
        self._runs = [run for run in home.runs.matching() if agent_keys(home.runs.settings(run)["outer"]) == wanted]
        """The runs of the same agent. A smoke run is one, since only its batch and its jobs are smaller."""

    def seconds_per_job(self, task: Task, *, on_pods: bool) -> Range | None:
        """Return how long a job and its evaluation take. A smoke run's tasks have lower limits, so they never match."""
        samples = []
        for episode in self._episodes:
            if episode.task != task or episode.status != "completed":
                continue
            jobs, pod_seconds = self._home.ledger.jobs_of(episode.id)
            if on_pods and jobs and pod_seconds:
                samples.append(pod_seconds / jobs)
            elif not on_pods and jobs and episode.result and episode.result.trained:
                samples.append(episode.result.trained.seconds + (episode.result.eval_seconds or 0))
        return _around(statistics.fmean(samples), len(samples)) if any(samples) else None

    def jobs_per_episode(self, task: Task) -> Range | None:
        """Return how many new jobs this agent's episodes train. A job that is invalid or repeated trains none."""
        episodes = [episode for episode in self._episodes if episode.task == task and episode.run in self._runs]
        if len(episodes) < _FEWEST_EPISODES_FOR_A_SHARE:
            return None
        mean = statistics.fmean(self._home.ledger.jobs_of(episode.id)[0] for episode in episodes)
        # An agent that learns comes to write more valid jobs, so the high end stays at the most that the task allows.
        return Range(_around(mean, len(episodes)).low, mean, max(mean, task.max_jobs))

    def agent_usd_per_episode(self) -> Range | None:
        """Return what sampling an episode and training on it cost. It does not depend on the size of a step."""
        costs = [self._home.ledger.agent_costs(run) for run in self._runs]
        trained = sum(step.episodes for run in self._runs for step in self._home.runs.steps(run))
        if not trained:
            return None
        # An asynchronous run has sampled more episodes than it has trained on.
        updates_usd, calls_usd, sampled = map(sum, zip(*costs, strict=True))
        usd = updates_usd / trained + calls_usd / max(1, sampled)
        return _around(usd, trained) if usd else None

    def boot_seconds(self) -> float | None:
        """Return how long a pod takes to become ready."""
        for row in self._home.ledger.by("kind"):
            if (row["kind"], row["simulated"]) == ("pod_boot", self._simulated):
                return float(row["seconds"] / row["entries"])
        return None


def _around(mean: float, count: int) -> Range:
    """Allow for the error of a mean of `count` values, and for an agent whose habits change as it learns."""
    factor = 1.25 + 1.5 / math.sqrt(count)
    return Range(mean / factor, mean, mean * factor)
