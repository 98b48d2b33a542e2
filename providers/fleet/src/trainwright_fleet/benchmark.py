"""Measures the time and cost of a task's reference job, on each rung of the ladder and for each base model."""

import asyncio
import statistics
import time
from dataclasses import dataclass

from trainwright import (
    ConfigError,
    Engine,
    Episode,
    InfrastructureFault,
    OverBudget,
    Progress,
    Task,
    derive_seed,
    digest,
)
from trainwright_fleet.config import FleetConfig, Rung

_FINISHED_BENCHMARKS = "finished benchmarks"
"""A fact of the home. An interrupted benchmark is not counted, so the same command resumes it."""
_MAX_WAIT_MINUTES = 10
"""A rung that has no stock for this long is skipped."""


@dataclass(frozen=True)
class Measurement:
    """The time and cost of one job, or the reason why it failed."""

    rung: Rung
    model: str
    seconds: float | None = None
    usd: float | None = None
    error: str | None = None


async def measure_ladder(engine: Engine) -> list[Measurement]:
    """Rent pods of one rung after another, and run the reference job on them.

    The home keeps the timings, and uses them for `cheapest_per_job` and for estimates. Raises OverBudget at a cap.
    """
    selection = engine.settings.provider
    config = engine.settings.config_for(engine.registry.get("provider", selection.type), "provider")
    task = engine.task()
    if not isinstance(config, FleetConfig):
        raise ConfigError(f"the {selection.type} provider has no ladder: pass --provider runpod or mock")
    if await engine.pods():
        raise InfrastructureFault("this home has pods, which would take the jobs: wait, or run `trainwright pods down`")
    tasks = [task.model_copy(update={"models": (model,), "max_jobs": 1}) for model in task.models]
    measurements: list[Measurement] = []
    number = int(engine.home.fact(_FINISHED_BENCHMARKS) or 0)
    ladder, started = config.ladder_for(engine.trainer.gpus), time.monotonic()
    for finished, rung in enumerate(ladder, 1):
        only_this_rung = {"ladder": [rung.model_dump()], "wait_minutes": min(config.wait_minutes, _MAX_WAIT_MINUTES)}
        async with engine.variant(provider=selection.model_copy(update=only_this_rung)) as variant:
            episodes = await asyncio.gather(*(_run_job(variant, model_task, rung, number) for model_task in tasks))
        measurements += [_measurement(engine, episode, rung) for episode in episodes]
        seconds_left = (time.monotonic() - started) * (len(ladder) - finished) / finished
        engine.on_progress("", Progress(stage="rungs", step=finished, steps=len(ladder), seconds_left=seconds_left))
    engine.home.note(_FINISHED_BENCHMARKS, str(number + 1))
    return measurements


def best_ladder(measurements: list[Measurement]) -> list[Rung]:
    """Return the rungs that finished every model's job, starting with the lowest mean cost of a job."""
    costs: dict[Rung, list[float | None]] = {}
    for measurement in measurements:
        costs.setdefault(measurement.rung, []).append(measurement.usd)
    means = {rung: statistics.fmean(filter(None, usd)) for rung, usd in costs.items() if all(usd)}
    return sorted(means, key=lambda rung: means[rung])


async def _run_job(engine: Engine, task: Task, rung: Rung, number: int) -> Episode:
    # With a fixed seed, the job's result on another rung, or in an earlier benchmark, would be reused.
    key = digest("benchmark", number, engine.settings.provider.type, rung.model_dump(), task.model_dump())
    seed = derive_seed(key) % 2**48
    return await engine.run_episode(task, engine.policy(task, seed, agent="reference"), seed, key=key)


def _measurement(engine: Engine, episode: Episode, rung: Rung) -> Measurement:
    model = episode.task.models[0].name
    if episode.status == "over_budget":
        raise OverBudget(f"{episode.error}. The finished measurements are kept: raise the cap, and run this again")
    if episode.status != "completed":
        return Measurement(rung, model, error=episode.error or episode.status)
    seconds, usd = engine.home.ledger.last_entry(episode.id, "pod_job")
    return Measurement(rung, model, seconds, usd)
