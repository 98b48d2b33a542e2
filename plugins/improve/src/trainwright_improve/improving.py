"""One episode of experiments, for the sake of its model."""

from pathlib import Path
from typing import Any

from trainwright.engine import Engine
from trainwright.episodes.agent import profile_of
from trainwright.errors import InfrastructureFault, OverBudget
from trainwright.interval import wilson_interval
from trainwright.records.episode import Episode
from trainwright.rollout.digest import digest
from trainwright.tasks.task import Task

USUAL_JOBS = 4


async def improve(
    engine: Engine, task: Task, *, budget_usd: float | None = None, max_jobs: int | None = None
) -> dict[str, Any]:
    """Let the engine's agent experiment. Called again, it goes on where it was, or gives the same answer.

    `budget_usd` covers all that this call spends. It is `budget.episode_usd` by default.
    """
    task = task.model_copy(update={"max_jobs": max_jobs or (task.max_jobs if task.max_jobs > 1 else USUAL_JOBS)})
    settings = engine.settings
    usd = settings.budget.episode_usd if budget_usd is None else budget_usd
    simulated = engine.registry.get("provider", settings.provider.type).simulated
    caps = (engine.home.ledger.total_usd(simulated=simulated) + usd, settings.budget.total_usd)
    budget = {"episode_usd": usd, "total_usd": min(cap for cap in caps if cap is not None)}
    async with engine.variant(
        budget=settings.budget.model_copy(update=budget),
        episode=settings.episode.model_copy(update={"submit_best": True}),
    ) as capped:
        policy = capped.policy(task, settings.seed)
        try:
            ground = [baseline.key for baseline in await capped.baselines(task)]
        except OverBudget:
            raise OverBudget(f"${usd:g} does not cover the base model's score: raise the budget") from None
        rules = settings.model_dump(mode="json", include={"seed", "agent", "episode", "reward", "inner"})
        key = digest("improve", task.model_dump(), profile_of(policy).model_dump(), ground, rules, usd)
        if earlier := capped.home.episodes.named(key):
            episode = await capped.resume_episode(earlier.id, policy)
        else:
            episode = await capped.run_episode(task, policy, settings.seed, key=key)
    if episode.status == "over_budget":
        raise OverBudget(f"${usd:g} ran out before a model was scored. Raise the budget: finished jobs are kept")
    if episode.reward is None:
        raise InfrastructureFault(f"{episode.error}. Run this again to go on: finished jobs are kept")
    return _finding(episode)


def _finding(episode: Episode) -> dict[str, Any]:
    improved, folder = bool(episode.uplift_ci and episode.uplift_ci[0] > 0), Path(episode.path)
    job = folder / (f"experiments/{episode.chosen}/workspace" if episode.chosen else "workspace")
    scores = episode.result.scores if episode.result else None
    return {
        **episode.summary(),
        "improved": improved,
        "post_ci": wilson_interval(scores) if scores else None,
        "adapter": str(folder / "adapter") if improved and not episode.simulated else None,
        "job": str(job) if improved else None,
    }
