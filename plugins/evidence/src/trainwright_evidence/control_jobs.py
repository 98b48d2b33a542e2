"""Runs control jobs, which should teach little or nothing, beside a task's reference job.

Any gain that a control job also achieves cannot be credited to the reference job's reward.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from trainwright import (
    Engine,
    EnvironmentType,
    Episode,
    InfrastructureFault,
    Job,
    Status,
    Task,
    TrainwrightError,
    paired_interval,
)
from trainwright_evidence.agents import raise_if_over_budget
from trainwright_evidence.progress import with_progress

# This text is part of each control job's hash, so a change to it would make existing homes train the jobs again.
_CONTROL_RUBRICS = {
    "random_reward": """
import random as _random

_coin = _random.Random(0)


def control(task, rollout):
    return float(_coin.random() < 0.5)
""",
    "format_only": """

def control(task, rollout):
    return float(rollout.answer is not None and not any(call.error for call in rollout.calls))
""",
}


@dataclass(frozen=True)
class JobOutcome:
    """The result of the reference job or of one control job."""

    job: str
    id: str
    """The id of the job's episode."""
    status: Status
    error: str | None
    post: float | None
    uplift: float | None
    uplift_ci: tuple[float, float] | None
    reference_lead: float | None
    """The reference job's score minus this job's. It is None for the reference job, and if either has no score."""
    reference_lead_ci: tuple[float, float] | None


@dataclass(frozen=True)
class ControlResults:
    """The results of all the jobs. The fields are those of `controls --json`."""

    task: str
    split: str
    eval_items: int
    best_pre: float | None
    simulated: bool
    jobs: list[JobOutcome]


async def controls(engine: Engine, task: Task) -> dict[str, Any]:
    """Train and score a task's reference job, its starter job and three control jobs, all with the engine's seed.

    Each control job differs from the reference job in one respect. Raises TrainwrightError if the reference job or
    the starter is not valid, OverBudget if a cap stops a job, and InfrastructureFault if the reference job cannot run.
    """
    return asdict(await run_controls(engine, task))


async def run_controls(engine: Engine, task: Task) -> ControlResults:
    """Do the work of `controls`, and return the typed result."""
    family = engine.family(task)
    reference_job = await _validated_job(engine, task, family.reference(task), "reference job")
    jobs = {
        "reference": reference_job,
        "starter": await _validated_job(engine, task, family.starter(task), "starter"),
        **control_jobs_for(
            reference_job,
            await _job_with_reward(engine, task, reference_job),
            engine.registry.get("environment", task.environment)(),
        ),
    }
    seed = engine.settings.seed
    runs = [engine.run_job(task, job, seed, author=name) for name, job in jobs.items()]
    episodes = await with_progress(engine, "jobs", runs)
    raise_if_over_budget(episodes)
    reference = episodes[0]
    if reference.status == "infra_failed":
        raise InfrastructureFault(f"the reference job could not be run: {reference.error}")
    return ControlResults(
        task=task.name,
        split=engine.settings.eval.split,
        eval_items=task.eval_items,
        best_pre=reference.best_pre,
        simulated=reference.simulated,
        jobs=[_outcome(name, episode, reference) for name, episode in zip(jobs, episodes, strict=True)],
    )


async def _job_with_reward(engine: Engine, task: Task, reference: Job) -> Job | None:
    """Return the job whose reward the controls replace, or None if the task allows no such job.

    A supervised job never reads its rubric, so with another rubric it would just repeat the reference job's gain.
    """
    if any(stage.method != "sft" for stage in reference.settings.stages):
        return reference
    if "grpo" not in task.methods:
        return None
    files = engine.family(task).reference(task.model_copy(update={"methods": ("grpo",)}))
    return await _validated_job(engine, task, files, "reference job for grpo")


def control_jobs_for(reference: Job, with_reward: Job | None, environment_type: EnvironmentType) -> dict[str, Job]:
    """Return the control jobs by name. They are built to learn nothing, so validation would refuse them."""
    no_training = reference.settings.model_copy(update={"steps": 1, "learning_rate": 0.0, "prime_rl": {}, "stage": ()})
    jobs = {"no_training": Job.freeze(reference.files, no_training)}
    if with_reward is not None:
        for name, source in _CONTROL_RUBRICS.items():
            jobs[name] = _with_rubric(with_reward, source, environment_type)
    return jobs


def _with_rubric(job: Job, source: str, environment_type: EnvironmentType) -> Job:
    """Return a job whose only rubric function is `control`, which `source` defines."""
    # The rubric's weights name functions that the job no longer uses.
    stages = tuple(
        stage.model_copy(update={"rubric": {}}) if hasattr(stage, "rubric") else stage for stage in job.settings.stage
    )
    settings = job.settings.model_copy(update={"rubric": {}, "stage": stages})
    return Job.freeze(environment_type.with_only_reward(job.files, source), settings)


async def _validated_job(engine: Engine, task: Task, files: Mapping[str, str], label: str) -> Job:
    verdict = await engine.validate_files(task, files)
    if verdict.job is None:
        problems = "\n".join(str(problem) for problem in verdict.problems)
        raise TrainwrightError(f"the {label} of {task.name} is not valid:\n{problems}")
    return verdict.job


def _outcome(name: str, episode: Episode, reference: Episode) -> JobOutcome:
    scores = episode.result.scores if episode.result else None
    reference_scores = reference.result.scores if reference.result else None
    lead, lead_interval = None, None
    if scores and reference_scores and episode is not reference:
        lead = (sum(reference_scores) - sum(scores)) / len(scores)
        lead_interval = paired_interval(reference_scores, scores)
    return JobOutcome(
        job=name,
        id=episode.id,
        status=episode.status,
        error=episode.error,
        post=episode.post,
        uplift=episode.uplift,
        uplift_ci=episode.uplift_ci,
        reference_lead=lead,
        reference_lead_ci=lead_interval,
    )
