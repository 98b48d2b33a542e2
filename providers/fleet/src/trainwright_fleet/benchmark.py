"""The time and dollars of a task's reference job, on each rung of the ladder and for each base model."""

import asyncio
import secrets
import statistics
from dataclasses import dataclass
from typing import Any

from trainwright.config.selection import selected_plugin
from trainwright.engine import Engine
from trainwright.errors import ConfigError, InfrastructureFault
from trainwright.tasks.task import Task
from trainwright_fleet.config import FleetConfig, Rung

_STOCK_MINUTES = 10


@dataclass(frozen=True)
class Measure:
    rung: Rung
    model: str
    seconds: float | None = None
    usd: float | None = None
    error: str | None = None


async def benchmark(engine: Engine) -> list[Measure]:
    """It rents real pods, one rung after another. Their timings also serve `cheapest_per_job` and estimates."""
    config, task = selected_plugin("provider", engine.settings, engine.registry)[1], engine.task()
    if not isinstance(config, FleetConfig):
        raise ConfigError(f"the {engine.settings.provider.type} provider has no ladder: pass --provider runpod or mock")
    if await engine.pods():
        raise InfrastructureFault("this home has pods, which would take the jobs: wait, or run `trainwright pods down`")
    found: list[Measure] = []
    for rung in config.ladder:
        alone = {"ladder": [rung.model_dump()], "wait_minutes": min(config.wait_minutes, _STOCK_MINUTES)}
        provider = engine.settings.provider.model_copy(update=alone)
        async with engine.variant(provider=provider) as narrowed:
            tasks = [task.model_copy(update={"models": (model,), "max_jobs": 1}) for model in task.models]
            found += await asyncio.gather(*(_measure(narrowed, one, rung) for one in tasks))
    return found


def best_ladder(measures: list[Measure]) -> list[dict[str, Any]]:
    """The rungs that finished every model's job, the cheapest job first."""
    costs = {m.rung: [other.usd for other in measures if other.rung == m.rung] for m in measures}
    means = {rung: statistics.fmean(filter(None, usd)) for rung, usd in costs.items() if all(usd)}
    return [rung.model_dump(exclude_none=True) for rung in sorted(means, key=means.__getitem__)]


async def _measure(engine: Engine, task: Task, rung: Rung) -> Measure:
    seed = secrets.randbits(48)  # A new one, or the job would be reused from another rung.
    episode = await engine.run_episode(task, engine.policy(task, seed, agent="reference"), seed)
    if episode.status != "completed":
        return Measure(rung, task.models[0].name, error=episode.error or episode.status)
    return Measure(rung, task.models[0].name, *engine.home.ledger.last_entry(episode.id, "pod_job"))
