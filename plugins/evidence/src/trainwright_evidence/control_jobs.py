"""Jobs that should teach little or nothing, beside one that should. What they gain too is not the reward's doing."""

from collections.abc import Mapping
from typing import Any

from trainwright.engine import Engine
from trainwright.errors import InfrastructureFault, TrainwrightError
from trainwright.interval import paired_interval
from trainwright.jobs.job import Job
from trainwright.records.episode import Episode
from trainwright.rollout.concurrency import together
from trainwright.tasks.task import Task
from trainwright_evidence.players import refuse_if_capped

FILE = "environment.py"
_RUBRICS = {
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


async def controls(engine: Engine, task: Task) -> dict[str, Any]:
    """All but the starter differ from the reference job in one thing, and all train with the engine's seed."""
    family = engine.family(task)
    reference = await _probed(engine, task, family.reference(task), "reference job")
    still = reference.settings.model_copy(update={"steps": 1, "learning_rate": 0.0, "prime_rl": {}})
    jobs = {
        "reference": reference,
        "starter": await _probed(engine, task, family.starter(task), "starter"),
        "no_training": Job.freeze(reference.files, still),
        **{name: _with_rubric(reference, source) for name, source in _RUBRICS.items()},
    }
    episodes = await together(
        engine.run_job(task, job, engine.settings.seed, author=name) for name, job in jobs.items()
    )
    refuse_if_capped(episodes)
    if episodes[0].status == "infra_failed":
        raise InfrastructureFault(f"the reference job could not be run: {episodes[0].error}")
    return {
        "task": task.name,
        "split": engine.settings.eval.split,
        "eval_items": task.eval_items,
        "best_pre": episodes[0].best_pre,
        "simulated": episodes[0].simulated,
        "jobs": [_row(name, episode, episodes[0]) for name, episode in zip(jobs, episodes, strict=True)],
    }


async def _probed(engine: Engine, task: Task, files: Mapping[str, str], what: str) -> Job:
    verdict = await engine.validate_files(task, files)
    if verdict.job is None:
        raise TrainwrightError("\n".join([f"the {what} of {task.name} is not valid:", *map(str, verdict.problems)]))
    return verdict.job


def _with_rubric(job: Job, source: str) -> Job:
    files = {**job.files, FILE: f"{job.files[FILE]}\n{source}\n\nRUBRIC = [control]\n"}
    return Job.freeze(files, job.settings.model_copy(update={"rubric": {}}))


def _row(name: str, episode: Episode, reference: Episode) -> dict[str, Any]:
    shown = {key: getattr(episode, key) for key in ("id", "status", "error", "post", "uplift", "uplift_ci")}
    ours, theirs = (e.result.scores if e.result else None for e in (episode, reference))
    if not ours or not theirs or episode is reference:
        return {"job": name, **shown, "reference_lead": None, "reference_lead_ci": None}
    lead = (sum(theirs) - sum(ours)) / len(ours)
    return {"job": name, **shown, "reference_lead": lead, "reference_lead_ci": paired_interval(theirs, ours)}
