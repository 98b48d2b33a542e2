"""Estimates what a run would cost, from current prices and from what this home has measured.

docs/guides/costs.md lists the assumptions.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainwright.episodes.instructions import SYSTEM, brief_instructions
from trainwright.episodes.services import Services
from trainwright.episodes.workspace import INSTRUCTIONS
from trainwright.errors import TrainwrightError
from trainwright.outer.history import History
from trainwright.outer.range import Range
from trainwright.outer.readiness import require_ready
from trainwright.outer.traits import OuterTrainerTraits
from trainwright.scheduler.provider import Quote
from trainwright.store.ledger import Payer
from trainwright.tasks.loading import load_outer_tasks
from trainwright.tasks.task import Task

_BUSY_SHARE = 0.85
"""The share of its billed time that a pod spends on jobs, as measured on the mock provider with synchronous steps."""
_BOOT_SECONDS = Range(60, 600, 1200)
_LONGEST_IDLE_SECONDS = 600
_EVALUATION_SECONDS = Range(30, 180, 600)
_SHORTEST_SHARE_OF_THE_LIMIT = 0.1
_CHARACTERS_A_TOKEN = 3.5
_TOKENS_OF_THE_TOOLS = 600
_NOTHING = Range.exactly(0)


@dataclass(frozen=True)
class _TaskEstimate:
    task: Task
    quote: Quote
    seconds_per_job: Range
    is_measured: bool
    jobs_per_episode: Range
    missing_baselines: int

    @property
    def usd_per_second(self) -> Range:
        cheapest, dearest = self.quote.price_range or (self.quote.usd_per_hour, self.quote.usd_per_hour)
        return Range(cheapest, self.quote.usd_per_hour, dearest) * (1 / 3600)

    @property
    def usd_per_episode(self) -> Range:
        return self.jobs_per_episode * self.seconds_per_job * self.usd_per_second

    def as_json(self) -> dict[str, Any]:
        timing = {"seconds_per_job": self.seconds_per_job.expected, "measured": self.is_measured}
        return {"task": self.task.name, "jobs": self.task.max_jobs, **self.quote.model_dump(), **timing}


async def estimate_run(services: Services, trainer: OuterTrainerTraits, resume: str | None) -> dict[str, Any]:
    """Return the JSON object that `train --dry-run --json` prints. Raises ConfigError if the run could not start."""
    settings, home, provider = services.settings, services.home, services.jobs.provider
    run = home.runs.find(resume) if resume else None
    tasks, held_out_tasks = load_outer_tasks(settings, services.registry)
    episodes_per_step = trainer.episodes_per_step()
    if episodes_per_step is None:
        raise TrainwrightError(f"the outer trainer {trainer.name} does not say how many episodes a step has")
    await require_ready(services, trainer, (*tasks, *held_out_tasks))
    steps = range(1 + (home.runs.count_steps(run) if run else 0), 1 + settings.outer.steps)
    episodes, group_size = len(steps) * episodes_per_step, trainer.episodes_per_group() or episodes_per_step
    scorings = sum(step % settings.outer.held_out_every == 0 or step == settings.outer.steps for step in steps)
    held_out_episodes = scorings * group_size * len(held_out_tasks)

    history = History(home, settings, trainer, simulated=provider.simulated)
    trained = [await _estimate_task(services, history, task, group_size) for task in tasks]
    held_out = [await _estimate_task(services, history, task, group_size) for task in held_out_tasks]
    jobs_at_once = min(each.quote.jobs_at_once for each in trained)
    agent = history.agent_usd_per_episode() or _predict_agent(services, trainer, tasks)
    usd: dict[str, Range | None] = {}
    usd["jobs"] = jobs = _mean([each.usd_per_episode for each in trained]) * episodes
    usd["held_out"] = held_out_jobs = _mean([each.usd_per_episode for each in held_out]) * held_out_episodes
    baselines = [_EVALUATION_SECONDS * each.usd_per_second * each.missing_baselines for each in (*trained, *held_out)]
    usd["baselines"] = sum(baselines, _NOTHING)
    pods = min(jobs_at_once, episodes_per_step + group_size * len(held_out))
    price = _mean([each.usd_per_second for each in trained])
    usd["boot_and_idle"] = _boot_and_idle(history, jobs + held_out_jobs, price, pods, len(steps))
    usd["agent"] = agent and agent * (episodes + held_out_episodes)
    usd["storage"] = trainer.predict_storage_usd(len(steps))

    total = sum(filter(None, usd.values()), _NOTHING)
    payer = Payer(run=run or "new", budget=settings.budget)
    cap = home.ledger.refusal("", total.expected, payer, simulated=provider.simulated) if total.expected else None
    seconds_per_episode = statistics.fmean(each.task.max_jobs * each.seconds_per_job.expected for each in trained)
    return {
        "steps": len(steps),
        "episodes": episodes,
        "held_out_episodes": held_out_episodes,
        "tasks": [each.as_json() for each in trained],
        "usd": {kind: cost and cost.expected for kind, cost in usd.items()},
        "usd_ranges": {kind: cost and [cost.low, cost.high] for kind, cost in usd.items()},
        "total_usd": total.expected,
        "total_usd_range": [total.low, total.high],
        "jobs_at_once": jobs_at_once,
        "seconds": len(steps) * math.ceil(episodes_per_step / jobs_at_once) * seconds_per_episode,
        "stopped_by": cap,
        "simulated": provider.simulated,
    }


async def _estimate_task(services: Services, history: History, task: Task, group_size: int) -> _TaskEstimate:
    quote = await services.jobs.provider.quote(task, services.trainer.gpus)
    measured, limit = history.seconds_per_job(task, on_pods=bool(quote.gpu)), task.limits.train_seconds
    unmeasured = Range(_SHORTEST_SHARE_OF_THE_LIMIT * limit, limit, limit + _EVALUATION_SECONDS.high)
    # A group's episodes share a seed, so if they all write the same job, it is trained only once.
    jobs = history.jobs_per_episode(task) or Range(1 / group_size, task.max_jobs, task.max_jobs)
    missing_baselines = 0 if await services.baselines.are_frozen(task) else len(task.models)
    return _TaskEstimate(task, quote, measured or unmeasured, bool(measured), jobs, missing_baselines)


def _predict_agent(services: Services, trainer: OuterTrainerTraits, tasks: Sequence[Task]) -> Range | None:
    predictions = []
    for task in tasks:
        is_brief = getattr(trainer.config, "brief", False)
        prompt = (
            brief_instructions(task) if is_brief else SYSTEM + services.first_files(task, starter=False)[INSTRUCTIONS]
        )
        tokens = round(len(prompt) / _CHARACTERS_A_TOKEN) + _TOKENS_OF_THE_TOOLS
        if (prediction := trainer.predict_episode_usd(tokens, task.max_jobs)) is None:
            return None
        predictions.append(prediction)
    return _mean(predictions)


def _boot_and_idle(history: History, jobs_usd: Range, usd_per_second: Range, pods: int, steps: int) -> Range:
    """At best one pod boots once. At worst every pod boots for every step, and idles while that step ends."""
    if not steps:
        return _NOTHING
    measured = history.boot_seconds()
    boot = Range(measured / 2, measured, 1.5 * measured) if measured else _BOOT_SECONDS
    worst = steps * pods * (boot.high + min(boot.high, _LONGEST_IDLE_SECONDS))
    booting = Range(boot.low, pods * boot.expected, worst) * usd_per_second
    return booting + Range(0, jobs_usd.expected, jobs_usd.high) * (1 / _BUSY_SHARE - 1)


def _mean(ranges: Sequence[Range]) -> Range:
    return sum(ranges, _NOTHING) * (1 / max(1, len(ranges)))
