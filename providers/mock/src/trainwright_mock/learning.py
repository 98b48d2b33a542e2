"""The made-up law that gives simulated scores and training times. docs/providers.md states it."""

import math
import random
from pathlib import Path

from trainwright import Bundle, JobSettings, Trained, derive_seed
from trainwright_mock.config import MockConfig

_BEST_LEARNING_RATE = 3e-4
_MAX_SKILL = 0.9


def scores(bundle: Bundle) -> tuple[float, ...]:
    """Score a bundle's items. A model solves an item if its skill is above the item's fixed difficulty."""
    task = bundle.task.name
    skill = 0.15 + 0.3 * random.Random(derive_seed(task, _without_location(bundle.model.name))).random()
    if bundle.job:
        settings = bundle.job.settings
        for stage in settings.stages:
            skill = skill_after_stage(skill, settings.for_stage(stage))
        skill += random.Random(derive_seed(task, _job_identity(bundle), bundle.seed)).gauss(0, 0.03)
    difficulties = random.Random(f"{task} dev" if bundle.split == "dev" else task)
    return tuple(float(difficulties.random() < skill) for _ in bundle.items)


def skill_after_stage(skill: float, settings: JobSettings) -> float:
    """Return a model's skill after it has been trained with the settings of a single stage."""
    if not settings.learning_rate:
        return skill
    decades = math.log10(settings.learning_rate / _BEST_LEARNING_RATE)
    practice = 1 - math.exp(-settings.steps * settings.batch_size / 300)
    tuning = math.exp(-(decades**2) / 0.8 - (settings.temperature - 1) ** 2 / 0.5)
    collapse = min(1, max(0, 2 * decades - 2))
    return (skill + (_MAX_SKILL - skill) * practice * tuning) * (1 - collapse)


def simulate_training(bundle: Bundle, config: MockConfig, pace: float) -> Trained:
    """Return the time and the tokens of a bundle's job on a GPU of this pace, summed over the job's stages."""
    assert bundle.job
    limits = bundle.task.limits
    rng = random.Random(derive_seed(config.seed, bundle.task.name, _job_identity(bundle), bundle.seed))
    minutes = 0.0
    tokens = 0
    for stage in bundle.job.settings.stages:
        stage_minutes = rng.uniform(*config.job_minutes)
        if rng.random() < config.stragglers:
            stage_minutes *= rng.uniform(2, 4)
        minutes += stage_minutes
        tokens += stage.steps * stage.batch_size * limits.context_tokens // 4
    return Trained(seconds=min(60 * minutes / pace, limits.train_seconds), tokens=tokens)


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
