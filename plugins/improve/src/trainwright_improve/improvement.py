"""Runs one episode of experiments in order to keep the model that it produces."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright import (
    BudgetSettings,
    Engine,
    Episode,
    InfrastructureFault,
    OverBudget,
    Task,
    digest,
    profile_of,
    wilson_interval,
)

DEFAULT_MAX_JOBS = 4
"""The number of jobs that the agent may train if the task itself allows no experiments."""


@dataclass(frozen=True)
class Improvement:
    """The outcome of `improve`."""

    episode: Episode

    @property
    def improved(self) -> bool:
        """Whether the 95% interval of the uplift lies above zero."""
        interval = self.episode.uplift_ci
        return interval is not None and interval[0] > 0

    @property
    def post_ci(self) -> tuple[float, float] | None:
        """A 95% interval for the trained model's score, if a model was scored."""
        result = self.episode.result
        return wilson_interval(result.scores) if result and result.scores else None

    @property
    def adapter(self) -> str | None:
        """The folder of the trained weights, if the model improved. A simulated job has no weights."""
        if not self.improved or self.episode.simulated:
            return None
        return str(Path(self.episode.path, "adapter"))

    @property
    def job(self) -> str | None:
        """The folder of the job that trained the model, if the model improved."""
        if not self.improved:
            return None
        folder = Path(self.episode.path)
        if self.episode.chosen:
            folder = folder / "experiments" / str(self.episode.chosen)
        return str(folder / "workspace")

    def as_json(self) -> dict[str, Any]:
        """Return the JSON object that `improve --json` prints."""
        return {
            **self.episode.summary(),
            "improved": self.improved,
            "post_ci": self.post_ci,
            "adapter": self.adapter,
            "job": self.job,
        }


async def improve(
    engine: Engine, task: Task, *, budget_usd: float | None = None, max_jobs: int | None = None
) -> dict[str, Any]:
    """Let the engine's agent run experiments on a task, and return the JSON object that `improve --json` prints.

    If a call is interrupted, call it again with the same arguments and settings to resume it. If it had finished, it
    returns the stored result.

    `budget_usd` caps everything that this call spends, and defaults to `budget.episode_usd`. `max_jobs` defaults to
    the task's own value, or to 4 if the task allows no experiments. Raises OverBudget if the money runs out before a
    model is scored, and InfrastructureFault if a machine or an endpoint fails.
    """
    return (await improve_model(engine, task, budget_usd, max_jobs)).as_json()


async def improve_model(engine: Engine, task: Task, budget_usd: float | None, max_jobs: int | None) -> Improvement:
    """Do the work of `improve`, and return the typed result."""
    if not max_jobs:
        max_jobs = task.max_jobs if task.max_jobs > 1 else DEFAULT_MAX_JOBS
    if budget_usd is None:
        budget_usd = engine.settings.budget.episode_usd
    task = task.model_copy(update={"max_jobs": max_jobs})
    submitting_best = engine.settings.episode.model_copy(update={"submit_best": True})
    async with engine.variant(budget=_capped_budget(engine, budget_usd), episode=submitting_best) as capped:
        policy = capped.policy(task, engine.settings.seed)
        try:
            baseline_keys = [baseline.key for baseline in await capped.baselines(task)]
        except OverBudget:
            raise OverBudget(f"${budget_usd:g} does not cover scoring the base model: raise the budget") from None

        # Existing homes find their episodes by this key, so its inputs must not change. It uses the caller's settings,
        # without the changes that `capped` has.
        settings = engine.settings.model_dump(mode="json", include={"seed", "agent", "episode", "reward", "inner"})
        key = digest("improve", task.model_dump(), profile_of(policy).model_dump(), baseline_keys, settings, budget_usd)
        if earlier := capped.episode_with_key(key):
            episode = await capped.resume_episode(earlier.id, policy)
        else:
            episode = await capped.run_episode(task, policy, engine.settings.seed, key=key)

    if episode.status == "over_budget":
        advice = "Raise the budget and run the command again. Finished jobs will be reused"
        raise OverBudget(f"${budget_usd:g} ran out before a model was scored. {advice}")
    if episode.reward is None:
        raise InfrastructureFault(f"{episode.error}. Run the same command to resume. Finished jobs will be reused")
    return Improvement(episode)


def _capped_budget(engine: Engine, usd: float) -> BudgetSettings:
    """Return caps that allow `usd` of further spending.

    An episode's cap leaves out baselines and idle pods, so the cap on the whole home is lowered too.
    """
    budget = engine.settings.budget
    simulated = engine.registry.get("provider", engine.settings.provider.type).simulated
    total_usd = engine.home.ledger.total_usd(simulated=simulated) + usd
    if budget.total_usd is not None:
        total_usd = min(total_usd, budget.total_usd)
    return budget.model_copy(update={"episode_usd": usd, "total_usd": total_usd})
