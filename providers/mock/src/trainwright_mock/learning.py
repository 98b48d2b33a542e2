"""The made-up law that gives simulated scores. docs/providers.md states it."""

import math
import random
from pathlib import Path

from trainwright import Bundle, JobSettings, derive_seed

_BEST_RATE, _CEILING = 3e-4, 0.9


def scores(bundle: Bundle) -> tuple[float, ...]:
    """An item is solved if its difficulty, which is the same for every model, is below the skill."""
    task = bundle.task.name
    skill = 0.15 + 0.3 * random.Random(derive_seed(task, _placeless(bundle.model.name))).random()
    if bundle.job:
        luck = random.Random(derive_seed(task, job_name(bundle), bundle.seed)).gauss(0, 0.03)
        skill = trained_skill(skill, bundle.job.settings) + luck
    difficulties = random.Random(f"{task} dev" if bundle.split == "dev" else task)
    return tuple(float(difficulties.random() < skill) for _ in bundle.items)


def trained_skill(skill: float, settings: JobSettings) -> float:
    if not settings.learning_rate:
        return skill
    decades = math.log10(settings.learning_rate / _BEST_RATE)
    practice = 1 - math.exp(-settings.steps * settings.batch_size / 300)
    aim = math.exp(-(decades**2) / 0.8 - (settings.temperature - 1) ** 2 / 0.5)
    collapse = min(1, max(0, 2 * decades - 2))
    return (skill + (_CEILING - skill) * practice * aim) * (1 - collapse)


def job_name(bundle: Bundle) -> str | int:
    """What a job's luck is drawn from. Its hash covers the path of a model's folder, which must not matter."""
    assert bundle.job
    if (model := _placeless(bundle.model.name)) == bundle.model.name:
        return bundle.job.hash
    settings = bundle.job.settings.model_dump(mode="json") | {"base_model": model}
    return derive_seed(settings, bundle.job.files["environment.py"])


def _placeless(model: str) -> str:
    return Path(model).name if Path(model).is_absolute() else model
