"""Estimates what a run would cost, from current prices and from what this home has measured."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from trainwright.episodes.services import Services
from trainwright.errors import TrainwrightError
from trainwright.outer.traits import OuterTrainerTraits
from trainwright.scheduler.provider import Quote
from trainwright.store.ledger import Payer
from trainwright.tasks.loading import load_outer_tasks
from trainwright.tasks.task import Task

_BUSY_SHARE = 0.85
"""The share of its billed time that a pod spends on jobs, as measured on the mock provider with synchronous steps."""


@dataclass(frozen=True)
class _TaskEstimate:
    task: Task
    quote: Quote
    measured_seconds: float | None

    @property
    def seconds_per_job(self) -> float:
        return self.measured_seconds or self.task.limits.train_seconds

    @property
    def seconds_per_episode(self) -> float:
        return self.task.max_jobs * self.seconds_per_job

    @property
    def usd_per_episode(self) -> float:
        return self.seconds_per_episode * self.quote.usd_per_hour / 3600

    def as_json(self) -> dict[str, Any]:
        timing = {"seconds_per_job": self.seconds_per_job, "measured": bool(self.measured_seconds)}
        return {"task": self.task.name, "jobs": self.task.max_jobs, **self.quote.model_dump(), **timing}


async def estimate_run(services: Services, trainer: OuterTrainerTraits, resume: str | None) -> dict[str, Any]:
    """Return the JSON object that `train --dry-run --json` prints.

    It assumes that every episode trains all of its jobs anew, and leaves out baselines and held-out episodes.
    """
    settings, home, provider = services.settings, services.home, services.jobs.provider
    run = home.runs.find(resume) if resume else None
    tasks, _ = load_outer_tasks(settings, services.registry)
    episodes_per_step = trainer.episodes_per_step()
    if episodes_per_step is None:
        raise TrainwrightError(f"the outer trainer {trainer.name} does not say how many episodes a step has")
    steps = max(0, settings.outer.steps - (home.runs.count_steps(run) if run else 0))
    episodes = steps * episodes_per_step

    estimates = [await _estimate_task(services, task) for task in tasks]
    jobs_at_once = min(estimate.quote.jobs_at_once for estimate in estimates)
    seconds_per_episode = statistics.fmean(estimate.seconds_per_episode for estimate in estimates)
    jobs_usd = episodes * statistics.fmean(estimate.usd_per_episode for estimate in estimates) / _BUSY_SHARE
    update_usd = home.ledger.recent_update_usd()
    agent_usd = None if update_usd is None else steps * update_usd
    total_usd = jobs_usd + (agent_usd or 0)
    payer = Payer(run=run or "new", budget=settings.budget)
    return {
        "steps": steps,
        "episodes": episodes,
        "tasks": [estimate.as_json() for estimate in estimates],
        "usd": {"jobs": jobs_usd, "agent": agent_usd},
        "total_usd": total_usd,
        "jobs_at_once": jobs_at_once,
        "seconds": steps * math.ceil(episodes_per_step / jobs_at_once) * seconds_per_episode,
        "stopped_by": home.ledger.refusal("", total_usd, payer, simulated=provider.simulated) if total_usd else None,
        "simulated": provider.simulated,
    }


async def _estimate_task(services: Services, task: Task) -> _TaskEstimate:
    provider, home = services.jobs.provider, services.home
    quote = await provider.quote(task, services.trainer.gpus)
    if quote.gpu:
        return _TaskEstimate(task, quote, home.timings.mean_seconds(provider.name, task.name).get(quote.gpu))
    return _TaskEstimate(task, quote, home.ledger.recent_job_seconds())
