"""A task: one level of a family, with the models and limits that apply to it."""

from pathlib import Path
from typing import Any, Literal

import tomlkit
from pydantic import Field

from trainwright import defaults
from trainwright.inputs.tables import Table

GRPO = "grpo"
"""The training method of a job that names none."""
SFT = "sft"
"""Supervised fine-tuning."""


class Model(Table):
    """A small model. Its `name` is a Hugging Face id or a local folder, and its `dialect` is how it calls tools."""

    name: str = Field(min_length=1)
    dialect: Literal["native", "compact"]
    revision: str | None = None
    # Stored keys are hashes of a model's fields. The next two are left out at their defaults so that those stay valid.
    call_format: str = Field(default=defaults.CALL_FORMAT, exclude_if=lambda name: name == defaults.CALL_FORMAT)
    """The format of the model's calls in the native dialect. The evaluator's `check_model` chooses it."""
    fixes: tuple[str, ...] = Field(default=(), exclude_if=lambda fixes: not fixes)
    """What `check_model` found must be corrected for this model. Scores from before a correction are not reused."""

    @property
    def is_folder(self) -> bool:
        """Whether the model is a local folder, and not a Hugging Face id."""
        return Path(self.name).is_absolute()


class Limits(Table):
    """The most that a job may ask for. The evaluation always uses the full turn, token and context limits."""

    max_steps: int = Field(default=100, ge=1, le=100_000)
    """The most training steps, over all stages."""
    max_batch_size: int = Field(default=128, ge=2, le=4096)
    """The largest batch."""
    max_learning_rate: float = Field(default=0.01, gt=0, le=1)
    """The highest learning rate."""
    max_temperature: float = Field(default=2.0, gt=0, le=10)
    """The highest sampling temperature."""
    max_turns: int = Field(default=8, ge=1, le=200)
    """The most replies in one rollout."""
    max_tokens: int = Field(default=256, ge=1, le=65_536)
    """The most tokens in one reply."""
    max_lora_rank: int = Field(default=64, ge=1, le=1024)
    """The highest LoRA rank."""
    context_tokens: int = Field(default=2048, ge=32, le=1_048_576)
    """The most tokens in one rollout, including its prompt."""
    train_seconds: float = Field(default=1800, gt=0, le=604_800)
    """The longest time that the training may take. A job that takes longer fails."""
    gpu_memory_gb: float = Field(default=0, ge=0)
    """The memory of the smallest GPU that the task may be given."""

    def most_tokens(self, steps: int, batch_size: int) -> int:
        """Return the number of tokens that a job would train on if every rollout filled the context."""
        return steps * batch_size * self.context_tokens

    def ceilings(self) -> dict[str, float]:
        """Return the upper limit of each job.toml key that has one."""
        return {
            "steps": self.max_steps,
            "batch_size": self.max_batch_size,
            "learning_rate": self.max_learning_rate,
            "temperature": self.max_temperature,
            "max_turns": self.max_turns,
            "max_tokens": self.max_tokens,
        }


class Task(Table):
    """What the agent is asked to teach a small model."""

    family: str
    level: str
    description: str
    models: tuple[Model, ...] = Field(min_length=1)
    limits: Limits = Limits()
    eval_items: int = Field(default=128, ge=2, le=100_000)
    options: dict[str, Any] = {}
    """The config of the family."""
    max_jobs: int = Field(default=1, ge=1, le=100)
    """How many jobs the agent may train. With more than one, it can run experiments before it submits."""
    compute_tokens: int | None = Field(default=None, ge=1)
    label: str | None = None
    """Distinguishes tasks that have the same family and level."""
    # Stored keys are hashes of a task's fields. Those below are left out at their defaults so that the keys stay valid.
    methods: tuple[str, ...] = Field(default=(GRPO,), min_length=1, exclude_if=lambda methods: methods == (GRPO,))
    """The training methods that the stages of a job may use."""
    environment: str = Field(default=defaults.ENVIRONMENT, exclude_if=lambda name: name == defaults.ENVIRONMENT)
    """The type of environment that the agent writes."""
    libraries: tuple[str, ...] = Field(default=(), exclude_if=lambda libraries: not libraries)
    """The installed packages that a job's code may import, in addition to the standard library."""
    demonstration_noise: float = Field(default=0.0, ge=0, le=1, exclude_if=lambda share: not share)
    """The share of the demonstrations, in the starter and the reference job, that solve another item."""

    @property
    def name(self) -> str:
        """The task's name, as `family:level` or `family:level@label`."""
        name = f"{self.family}:{self.level}"
        return f"{name}@{self.label}" if self.label else name

    @property
    def token_budget(self) -> int:
        """The tokens that an episode's jobs may train on in total. By default, only the limits bound each job."""
        limits = self.limits
        return self.compute_tokens or self.max_jobs * limits.most_tokens(limits.max_steps, limits.max_batch_size)

    def model(self, name: str) -> Model:
        """Return the task's model of this name."""
        return next(model for model in self.models if model.name == name)

    def shortened(self, steps: int) -> "Task":
        """Return a copy whose jobs may have at most this many steps. Zero changes nothing."""
        max_steps = min(self.limits.max_steps, steps or self.limits.max_steps)
        return self.model_copy(update={"limits": self.limits.model_copy(update={"max_steps": max_steps})})

    def job_toml(self, **settings: Any) -> str:
        """Return the text of a job.toml with these settings, lowered to the task's limits where they exceed them."""
        names = [model.name for model in self.models]
        preferred = settings.pop("base_model", None)
        for key, ceiling in self.limits.ceilings().items():
            if key in settings:
                settings[key] = min(settings[key], ceiling)
        if "batch_size" in settings and "group_size" in settings:
            settings["group_size"] = min(settings["group_size"], settings["batch_size"])
            settings["batch_size"] -= settings["batch_size"] % settings["group_size"]
        if self.compute_tokens and "steps" in settings and "batch_size" in settings:
            affordable = self.compute_tokens // self.max_jobs // self.limits.most_tokens(1, settings["batch_size"])
            settings["steps"] = max(1, min(settings["steps"], affordable))
        return tomlkit.dumps({"base_model": preferred if preferred in names else names[0], **settings})
