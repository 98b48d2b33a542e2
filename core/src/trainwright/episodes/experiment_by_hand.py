"""An experiment outside any episode: it trains a folder's job, and scores it on the dev split only."""

from pathlib import Path
from typing import Any, Literal

from trainwright.disk import write_atomically
from trainwright.episodes.experiments import ExperimentResult
from trainwright.episodes.folders import validate_folder
from trainwright.episodes.scoring import score_base_model
from trainwright.episodes.services import Services
from trainwright.errors import InfrastructureFault, OverBudget
from trainwright.jobs.problem import Problem
from trainwright.jobs.result import Progress
from trainwright.records.episode import tokens_charged
from trainwright.store.episodes import new_id
from trainwright.store.ledger import Payer
from trainwright.stored import Stored
from trainwright.tasks.task import Task


class ExperimentSummary(Stored):
    """The fields of `experiment --json`."""

    status: Literal["completed", "job_failed", "invalid"]
    task: str
    seed: int
    eval_items: int
    error: str | None = None
    problems: tuple[Problem, ...] = ()
    base_model: str | None = None
    job_hash: str | None = None
    dev_baseline: float | None = None
    dev_score: float | None = None
    tokens: int = 0
    training_reward_by_step: dict[int, float] = {}
    failed_dev_items: list[dict[str, Any]] = []
    cached: bool = False
    simulated: bool = False
    cost_usd: float | None = 0.0
    path: str | None = None


async def run_experiment(services: Services, task: Task, folder: Path, seed: int) -> ExperimentSummary:
    """Raises InfrastructureFault or OverBudget if the job cannot be run through no fault of its own."""
    files, verdict = await validate_folder(services, task, folder)
    summary = ExperimentSummary(
        status="invalid", task=task.name, seed=seed, eval_items=task.eval_items, problems=verdict.problems
    )
    job = verdict.job
    if job is None:
        return summary

    jobs, model = services.jobs, task.model(job.settings.base_model)
    baseline = (await score_base_model(services, task, model, "dev", None)).result
    recipe = await jobs.recipe(task, job, await services.baselines.pinned(model), seed)
    request = await jobs.eval_request(task, recipe.model, "dev")
    # The id takes the place of an episode's in the ledger, so `budget.episode_usd` caps the experiment.
    id = new_id("exp")
    outputs = services.home.experiments_folder / id

    def report_progress(progress: Progress) -> None:
        services.on_progress("", progress)

    with jobs.requester(Payer(episode=id, budget=services.settings.budget), report_progress) as requester:
        training, result = await jobs.train_and_evaluate(requester, recipe, request, outputs)
    for name, text in files.items():
        write_atomically(outputs / "workspace" / name, text)
    fault = result.fault
    if fault and not fault.is_the_agents:
        raise OverBudget(fault.message) if fault.kind == "over_budget" else InfrastructureFault(fault.message)

    experiment = ExperimentResult.read(result, outputs)
    outcome = {
        "status": "job_failed" if fault else "completed",
        "error": fault.message if fault else None,
        "base_model": model.name,
        "job_hash": job.hash,
        "eval_items": len(request.items),
        "dev_baseline": baseline.mean,
        "dev_score": result.mean,
        "tokens": tokens_charged(task, job.settings, result),
        "training_reward_by_step": experiment.curve(),
        "failed_dev_items": experiment.failures(),
        "cached": training.cached,
        "simulated": jobs.provider.simulated,
        "cost_usd": services.home.ledger.episode_usd(id),
        "path": str(outputs),
    }
    return summary.model_copy(update=outcome)
