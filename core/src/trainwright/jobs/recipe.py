"""A recipe: a job together with everything else that its training depends on. It holds no evaluation item."""

import json
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field

from trainwright import defaults
from trainwright.carried import DESCRIPTION, JOURNAL, WORKSPACE
from trainwright.errors import InfrastructureFault, TrainwrightError
from trainwright.jobs.job import Job
from trainwright.jobs.options import Option, option_values
from trainwright.jobs.released_options import released_options
from trainwright.jobs.settings import JobSettings
from trainwright.json_lines import append_json_line
from trainwright.rollout.digest import derive_seed
from trainwright.rollout.loop import Rules
from trainwright.rollout.plan import Plan
from trainwright.sandbox.python_environment import Guest
from trainwright.stored import Stored
from trainwright.tasks.task import Limits, Model, Task


class Recipe(Stored):
    """A job, the model that it starts from, the task's limits, the training seed and the evaluation's rules."""

    job: Job
    model: Model
    limits: Limits
    seed: int
    rules: Rules
    """The evaluation's rules. The job's settings may change them for training."""
    environment: str = defaults.ENVIRONMENT
    """The type of the job's environment."""
    libraries: tuple[str, ...] = Field(default=(), exclude_if=lambda libraries: not libraries)
    """The task's libraries, which the job's code may import."""
    declared_options: dict[str, Option] = Field(default={}, exclude=True)
    """The options of the trainer that is about to train or export the job."""
    guest: Guest | None = Field(default=None, exclude=True)
    """What `carry` puts into the sandbox. It comes from the environment type, and plain Python does without it."""

    @property
    def settings(self) -> JobSettings:
        """The job's settings."""
        return self.job.settings

    @property
    def options(self) -> dict[str, Any]:
        """The value of every `[prime_rl]` option that applies to this job, by dotted path, including defaults."""
        return option_values(self.settings, released_options(self.limits) | self.declared_options)

    def stages(self) -> list["Recipe"]:
        """Return the recipe of each stage alone, with the settings and the seed that the stage is trained with."""
        count = len(self.settings.stages)
        return [self] if count == 1 else [recipe_of_stage(self, index) for index in range(count)]

    def carry(self, package: Path, *, scratch: Path | None = None, unsafe_no_sandbox: bool = False) -> None:
        """Copy the job, the rollout loop and the sandbox into the folder of a Python package.

        Code in that package can then run the job with `.portable.carried.CarriedJob`, without Trainwright installed.
        With `scratch`, the sandbox's files and a journal of events are kept in that folder.
        """
        if self.guest is None and self.environment != defaults.ENVIRONMENT:
            raise TrainwrightError(f"a job with a {self.environment} environment cannot be run by another program")
        if self.model.call_format != defaults.CALL_FORMAT and self.rules.dialect == "native" and not self.rules.plain:
            advice = f'give {self.model.name} dialect = "compact"'
            raise InfrastructureFault(f"another program cannot read the call format {self.model.call_format}: {advice}")
        description = {
            "plan": asdict(plan_of(self)),
            "sampling": {"temperature": self.settings.temperature, "max_tokens": self.settings.max_tokens},
            "guest": asdict(self.guest or Guest(self.libraries)),
            "files": sorted(self.job.files),
            "scratch": str(scratch) if scratch else None,
            "unsafe_no_sandbox": unsafe_no_sandbox,
        }
        files = {
            DESCRIPTION: json.dumps(description, indent=1),
            **{f"{WORKSPACE}/{name}": text for name, text in self.job.files.items()},
            **{f"portable/{name}": text for name, text in _portable_sources().items()},
        }
        for name, text in files.items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_bytes(text.encode())
        if scratch and (scratch / JOURNAL).exists():
            # The stages share a journal. Rollouts that were dropped as one stage ended must not count against the next.
            append_json_line(scratch / JOURNAL, {"played": True})


def recipe_for(task: Task, job: Job, model: Model, seed: int, rules: Rules) -> Recipe:
    """Return the recipe that trains a job for a task."""
    return Recipe(
        job=job,
        model=model,
        limits=task.limits,
        seed=seed,
        rules=rules,
        environment=task.environment,
        libraries=task.libraries,
    )


def plan_of(recipe: Recipe) -> Plan:
    """Return the plan of a recipe that has one stage."""
    settings = recipe.settings
    groups = settings.batch_size // settings.group_size
    return Plan(settings.applied_to(recipe.rules), settings.rubric, recipe.seed, settings.steps, groups)


def recipe_of_stage(recipe: Recipe, index: int) -> Recipe:
    """Return the recipe of one stage alone. Later stages have seeds of their own, so that they draw new items."""
    settings = recipe.settings.for_stage(recipe.settings.stages[index])
    seed = derive_seed(recipe.seed, "stage", index) if index else recipe.seed
    return recipe.model_copy(update={"job": Job.freeze(recipe.job.files, settings), "seed": seed})


def recipe_of_first_stages(recipe: Recipe, count: int) -> Recipe:
    """Return the recipe of the job that ends after `count` of this job's stages."""
    settings = recipe.settings.with_stages(recipe.settings.stages[:count])
    return recipe.model_copy(update={"job": Job.freeze(recipe.job.files, settings)})


def _portable_sources() -> dict[str, str]:
    """Return the source of the modules that need only the standard library, by path."""
    core = resources.files("trainwright")
    sources = {"__init__.py": "", "carried.py": (core / "carried.py").read_text("utf-8")}
    for name in ("errors.py", "chat_template.py", "transcript.py"):
        sources[name] = (core / name).read_text("utf-8").replace("\nfrom trainwright.", "\nfrom .")
    for folder in ("rollout", "sandbox"):
        for source in (core / folder).iterdir():
            if source.name.endswith(".py"):
                sources[f"{folder}/{source.name}"] = source.read_text("utf-8")
    return sources
