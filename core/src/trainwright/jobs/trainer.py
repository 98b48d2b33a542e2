"""The base class of inner trainers, which train the small model."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from trainwright.errors import TrainwrightError
from trainwright.jobs.options import Option
from trainwright.jobs.recipe import Recipe
from trainwright.jobs.released_options import released_options, schedule_problems
from trainwright.jobs.settings import GrpoStage, JobSettings, Stage
from trainwright.jobs.training import Training
from trainwright.plugin import Plugin
from trainwright.tasks.task import GRPO, Limits, Model


@dataclass(frozen=True)
class JobSize:
    """How much room a job takes. Zero means that it is not known."""

    gpu_memory_gb: float = 0
    """The memory that it needs on each GPU."""
    weights_gb: float = 0
    """The size of the weights that it saves."""


class InnerTrainer(Plugin):
    """Trains the small model. Every command loads every plugin, so import heavy libraries inside the methods."""

    plugin_kind = "inner_trainer"
    methods: ClassVar[Mapping[str, type[Stage]]] = {GRPO: GrpoStage}
    """The training methods that the trainer implements, each with the class that describes a stage's keys."""
    max_stages: ClassVar[int] = 1
    """How many stages one job may have. A trainer that allows several must train each of `Training.stages`."""
    resumes: ClassVar[bool] = False
    """Whether the trainer continues from `Training.checkpoint`. If not, an interrupted job starts again."""
    honours: ClassVar[Mapping[str, Sequence[str] | None]] = {}
    """A short way to implement `job_options`: names of standard options, each with its values or None for all."""
    ceilings: ClassVar[Mapping[str, float]] = {}
    """The trainer's own bounds on a task's limits, such as `max_temperature`. Validation applies the lower bound."""
    gpus: ClassVar[int] = 1
    """How many GPUs a job needs, on a machine that has any."""
    stays_warm: ClassVar[bool] = False
    """Whether the process may be reused for other requests. The trainer must then leave nothing that affects them."""

    def job_options(self, limits: Limits) -> Mapping[str, Option]:
        """Return the `[prime_rl]` keys that this trainer applies, by dotted path. Validation refuses all others."""
        options = {}
        for key, option in released_options(limits).items():
            if key in self.honours:
                values = self.honours[key]
                options[key] = option if values is None else replace(option, choices=tuple(values), hint="")
        return options

    def check_settings(self, settings: JobSettings) -> Iterable[tuple[str, str]]:
        """Yield the key and an explanation of each option that conflicts with the other settings of one stage."""
        return schedule_problems(settings)

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise InfrastructureFault if the trainer cannot train this model. It runs before any machine is rented."""

    def job_size(self, recipe: Recipe, *, largest: bool = False) -> JobSize:
        """Return the room that a job takes, or with `largest` the most that any job within its limits takes.

        A job is given only GPUs with that much memory. This runs before any machine is rented.
        """
        return JobSize()

    def set_up(self) -> str:
        """Install and check whatever the trainer needs on this machine, and return a one-line summary."""
        return "needs no set-up"

    @abstractmethod
    def prepare(self, model: Model) -> None:
        """Download the model, import libraries and check the machine. Neither the time nor a failure is the job's."""

    @abstractmethod
    async def train(self, training: Training, adapter: Path) -> None:
        """Train, and save a PEFT adapter or a whole model in `adapter`. Raise JobFault for what the job caused."""

    def export(self, recipe: Recipe, folder: Path) -> None:
        """Fill an empty folder with the job in a form that runs without Trainwright."""
        raise TrainwrightError(f"the {self.name} trainer cannot export a job")


def limits_under(trainer: InnerTrainer, limits: Limits) -> Limits:
    """Return a task's limits, lowered to the trainer's own ceilings."""
    lowered = {name: min(ceiling, getattr(limits, name)) for name, ceiling in trainer.ceilings.items()}
    return limits.model_copy(update=lowered)


def with_options_of(trainer: InnerTrainer, recipe: Recipe) -> Recipe:
    """Return the recipe with the options that this trainer declares."""
    return recipe.model_copy(update={"declared_options": dict(trainer.job_options(recipe.limits))})
