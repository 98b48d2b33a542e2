"""The made-up law that gives simulated scores, training times and metrics. docs/reference/providers.md states it."""

import math
import random
from pathlib import Path
from typing import Any

from trainwright import Bundle, JobSettings, StoredStage, Trained, derive_seed
from trainwright_mock.config import MockConfig

_SFT = "sft"
_BEST_LEARNING_RATE = 3e-4
_MAX_SKILL = 0.9
_BEST_SFT_LEARNING_RATE = 1e-3
_MAX_SFT_SKILL = 0.85
_DEMONSTRATIONS_IN_JOB_MINUTES = 4000
"""An sft stage samples nothing, so it gets through this many demonstrations in the time of one grpo stage."""
_MIN_REWARD = 1e-4


def scores(bundle: Bundle) -> tuple[float, ...]:
    """Score a bundle's items. A model solves an item if its skill is above the item's fixed difficulty."""
    task = bundle.task.name
    skill = _untrained_skill(bundle)
    if bundle.job:
        settings = bundle.job.settings
        for stage in settings.stages:
            skill = skill_after_stage(skill, settings.for_stage(stage))
        skill += random.Random(derive_seed(task, _job_identity(bundle), bundle.seed)).gauss(0, 0.03)
    difficulties = random.Random(f"{task} dev" if bundle.split == "dev" else task)
    return tuple(float(difficulties.random() < skill) for _ in bundle.items)


def skill_after_stage(skill: float, settings: JobSettings, steps: int | None = None) -> float:
    """Return a model's skill after a stage with these settings, or after only its first `steps` steps."""
    if not settings.learning_rate:
        return skill
    examples = (settings.steps if steps is None else steps) * settings.batch_size
    if _has_sft_stage(settings):
        decades = math.log10(settings.learning_rate / _BEST_SFT_LEARNING_RATE)
        room = max(0, _MAX_SFT_SKILL - skill)
        practice = 1 - math.exp(-examples / 500)
        tuning = math.exp(-(decades**2) / 1.5)
    else:
        decades = math.log10(settings.learning_rate / _BEST_LEARNING_RATE)
        room = _MAX_SKILL - skill
        practice = 1 - math.exp(-examples / 300)
        tuning = math.exp(-(decades**2) / 0.8 - (settings.temperature - 1) ** 2 / 0.5)
    collapse = min(1, max(0, 2 * decades - 2))
    return (skill + room * practice * tuning) * (1 - collapse)


def simulate_training(bundle: Bundle, config: MockConfig, pace: float) -> Trained:
    """Return the time and the tokens of a bundle's job on a GPU of this pace, summed over the job's stages."""
    assert bundle.job
    minutes = sum(_minutes_of_stages(bundle, config, pace))
    tokens = sum(_tokens_after(stage.steps, stage, bundle) for stage in bundle.job.settings.stages)
    return Trained(seconds=min(60 * minutes / pace, bundle.task.limits.train_seconds), tokens=tokens)


def simulate_metrics(bundle: Bundle, config: MockConfig, pace: float) -> list[dict[str, Any]]:
    """Return the lines of a job's metrics.jsonl, with the keys that the torch trainer writes.

    A job without an sft stage has none. Agents are shown these lines, so they would change a released rehearsal.
    """
    assert bundle.job
    settings = bundle.job.settings
    if not _has_sft_stage(settings):
        return []
    rng = random.Random(derive_seed("metrics", bundle.task.name, _job_identity(bundle), bundle.seed))
    minutes = _minutes_of_stages(bundle, config, pace)
    seconds_per_minute = simulate_training(bundle, config, pace).seconds / sum(minutes)
    skill = _untrained_skill(bundle)
    lines: list[dict[str, Any]] = []
    for index, stage in enumerate(settings.stages):
        stage_settings = settings.for_stage(stage)
        for step in range(stage.steps):
            reward = skill_after_stage(skill, stage_settings, step) * rng.lognormvariate(0, 0.04)
            line = {
                "step": len(lines) + 1,
                **_step_metrics(stage_settings, min(1, max(_MIN_REWARD, reward)), rng),
                "tokens": _tokens_after(step + 1, stage, bundle) - _tokens_after(step, stage, bundle),
                "seconds": seconds_per_minute * (sum(minutes[:index]) + minutes[index] * (step + 1) / stage.steps),
            }
            if len(settings.stages) > 1:
                line["stage"] = index + 1
            lines.append(line)
        skill = skill_after_stage(skill, stage_settings)
    return lines


def _step_metrics(settings: JobSettings, reward: float, rng: random.Random) -> dict[str, Any]:
    """Return what a step of a stage with these settings reports about its learning."""
    shared = {
        "reward": reward,
        "tool_errors": 0,
        "learning_rate": settings.learning_rate,
        "grad_norm": rng.lognormvariate(0, 0.3),
    }
    if _has_sft_stage(settings):
        return {**shared, "rubric": {}, "loss": -math.log(reward), "method": _SFT}
    return {**shared, "rubric": dict.fromkeys(settings.rubric, reward), "loss": rng.gauss(0, 0.02)}


def _minutes_of_stages(bundle: Bundle, config: MockConfig, pace: float) -> list[float]:
    """Return how long each stage takes, in minutes that have yet to be divided by the GPU's pace."""
    assert bundle.job
    settings = bundle.job.settings
    rng = random.Random(derive_seed(config.seed, bundle.task.name, _job_identity(bundle), bundle.seed))
    durations = []
    for stage in settings.stages:
        minutes = rng.uniform(*config.job_minutes)
        if rng.random() < config.stragglers:
            minutes *= rng.uniform(2, 4)
        if stage.method == _SFT:
            minutes *= stage.steps * stage.batch_size / _DEMONSTRATIONS_IN_JOB_MINUTES
        if _has_sft_stage(settings) and (max_seconds := getattr(stage, "max_seconds", None)):
            minutes = min(minutes, pace * max_seconds / 60)
        durations.append(minutes)
    return durations


def _tokens_after(steps: int, stage: StoredStage, bundle: Bundle) -> int:
    return steps * stage.batch_size * bundle.task.limits.context_tokens // 4


def _has_sft_stage(settings: JobSettings) -> bool:
    return any(stage.method == _SFT for stage in settings.stage)


def _untrained_skill(bundle: Bundle) -> float:
    return 0.15 + 0.3 * random.Random(derive_seed(bundle.task.name, _without_location(bundle.model.name))).random()


def _job_identity(bundle: Bundle) -> str | int:
    """Return the value that seeds a job's randomness.

    This is the job's hash, unless the model is a folder. The hash then covers the folder's path, which must not matter.
    """
    assert bundle.job
    if not bundle.model.is_folder:
        return bundle.job.hash
    settings = bundle.job.settings.model_dump(mode="json") | {"base_model": _without_location(bundle.model.name)}
    return derive_seed(settings, bundle.job.files["environment.py"])


def _without_location(model: str) -> str:
    return Path(model).name if Path(model).is_absolute() else model
