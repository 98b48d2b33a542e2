"""What a run would cost, from live prices and what this home has measured."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from trainwright.errors import TrainwrightError
from trainwright.outer.trainer import OuterTrainer
from trainwright.running.scoring import Scorer
from trainwright.settings.schema import Settings
from trainwright.store.ledger import Payer
from trainwright.tasks.task import Task

_BUSY_SHARE = 0.85
"""Of a pod's billed time, in synchronous batches on the mock."""


async def estimate(
    scorer: Scorer, settings: Settings, trainer: OuterTrainer, tasks: Sequence[Task], run: str | None
) -> dict[str, Any]:
    """Every episode is taken to run all its jobs anew. Baselines and held-out episodes are left out."""
    home, provider = scorer.home, scorer.provider
    if (batch := trainer.episodes_per_step()) is None:
        raise TrainwrightError(f"the outer trainer {trainer.name} does not say how many episodes a step has")
    steps = max(0, settings.outer.steps - (len(home.runs.steps(run)) if run else 0))
    rows: list[dict[str, Any]] = []
    for task in tasks:
        quote = await provider.quote(task, scorer.trainer.gpus)
        measured = home.timings.mean_seconds(provider.name, task.name).get(quote.gpu)
        seconds = measured if quote.gpu else home.ledger.recent_job_seconds()
        timing = {"seconds_per_job": seconds or task.limits.train_seconds, "measured": bool(seconds)}
        rows.append({"task": task.name, "jobs": task.max_jobs, **quote.model_dump(), **timing})
    at_once = min(row["jobs_at_once"] for row in rows)
    seconds_each = [row["jobs"] * row["seconds_per_job"] for row in rows]
    dollars_each = [spent * row["usd_per_hour"] / 3600 for spent, row in zip(seconds_each, rows, strict=True)]
    job_usd = statistics.fmean(dollars_each) / _BUSY_SHARE
    update = home.ledger.recent_update_usd()
    usd = {"jobs": steps * batch * job_usd, "agent": None if update is None else steps * update}
    total, payer = sum(filter(None, usd.values())), Payer(run=run or "new", budget=settings.budget)
    return {
        "steps": steps,
        "episodes": steps * batch,
        "tasks": rows,
        "usd": usd,
        "total_usd": total,
        "jobs_at_once": at_once,
        "seconds": steps * math.ceil(batch / at_once) * statistics.fmean(seconds_each),
        "stopped_by": home.ledger.refusal("", total, payer, simulated=provider.simulated) if total else None,
        "simulated": provider.simulated,
    }
