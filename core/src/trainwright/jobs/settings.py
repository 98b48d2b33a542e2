"""The settings in job.toml, and the stages that a job consists of."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from trainwright.inputs.tables import Table
from trainwright.rollout.loop import Rules
from trainwright.tasks.task import GRPO, Limits

MAX_SYSTEM_PROMPT = 4000
_LOWEST_TEMPERATURE = 0.01


class Stage(Table):
    """The keys of a `[[stage]]` table. Each training method has a subclass, which a trainer lists in its `methods`.

    A key that the table leaves out is taken from the top level of job.toml, or else from the subclass's default.
    """

    uses_rubric: ClassVar[bool] = False
    """Whether the method scores rollouts. If no stage of a job does, its environment needs no rubric."""
    uses_demonstrations: ClassVar[bool] = False
    """Whether the method trains on `Training.demonstrations`, which validation then tries out."""

    method: str
    steps: int = Field(ge=1)
    batch_size: int = Field(ge=1)
    learning_rate: float = Field(ge=0)

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield the key and an explanation of each value with which the method cannot learn."""
        if self.learning_rate == 0:
            yield "learning_rate", "must be above 0"


class GrpoStage(Stage):
    """Reinforcement learning, in which the rollouts of one item are compared with each other."""

    uses_rubric = True

    group_size: int = Field(ge=1)
    temperature: float = Field(ge=0)
    max_turns: int = Field(ge=1)
    max_tokens: int = Field(ge=1)
    rubric: dict[str, float] = {}

    def problems(self) -> Iterator[tuple[str, str]]:
        if self.group_size == 1:
            yield "group_size", "a group of 1 has nothing to be compared with; use 2 or more"
        elif self.batch_size % self.group_size:
            yield "batch_size", f"{self.batch_size} is not a multiple of group_size = {self.group_size}"
        if self.temperature < _LOWEST_TEMPERATURE:
            yield "temperature", f"below {_LOWEST_TEMPERATURE} every rollout of a group is the same; try 1.0"
        yield from super().problems()


class SftStage(Stage):
    """Supervised fine-tuning, in which the model imitates demonstrations. `batch_size` counts those of one step."""

    uses_demonstrations = True


class StoredStage(Stage):
    """A validated stage of any method. It can be read where the trainer that declares its keys is not installed."""

    model_config = ConfigDict(extra="allow")


class JobSettings(Table):
    """The contents of job.toml. In a validated job, every default has been filled in from the task.

    A job with a single GRPO stage is described by the top-level keys alone, however it was written. In any other job,
    `steps` is the total of all stages, and the other top-level keys are those of the first stage.
    """

    base_model: str
    """The small model to train. It must be one of the task's models."""
    steps: int = Field(default=12, ge=1)
    """The number of training steps."""
    batch_size: int = Field(default=32, ge=1)
    """The number of rollouts or demonstrations in one step."""
    group_size: int = Field(default=8, ge=1)
    """The number of rollouts of each item, which GRPO compares with each other."""
    learning_rate: float = Field(default=1e-4, ge=0)
    """The optimizer's learning rate."""
    temperature: float = Field(default=1.0, ge=0)
    """The temperature at which rollouts are sampled."""
    max_turns: int = Field(default=8, ge=1)
    """The most replies in one rollout. The default is the task's limit."""
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in one reply. The default is the task's limit."""
    system_prompt: str | None = Field(default=None, max_length=MAX_SYSTEM_PROMPT)
    """A system prompt for training only. The evaluation always uses the family's own prompt."""
    rubric: dict[str, float] = {}
    """The weight of each rubric function, by name. A function that is not listed has the weight 1."""
    prime_rl: dict[str, Any] = {}
    """The trainer options that the job sets, by dotted path, such as "trainer.optim.type"."""
    stage: tuple[StoredStage, ...] = Field(default=(), exclude_if=lambda stages: not stages)
    """The `[[stage]]` tables. Use `stages`, which also covers a job without any."""

    @property
    def stages(self) -> tuple[StoredStage, ...]:
        """The stages in the order in which they run. Each continues from the weights of the one before."""
        return self.stage or (StoredStage(method=GRPO, **self.model_dump(include=set(GrpoStage.model_fields))),)

    def for_stage(self, stage: Stage) -> "JobSettings":
        """Return the settings of a job that consists of this stage alone."""
        keys = stage.model_dump()
        # A method without groups trains on a different item in each place of a batch.
        shared = {"group_size": 1} | {name: keys[name] for name in keys if name in JobSettings.model_fields}
        is_plain_grpo = stage.method == GRPO and keys.keys() == GrpoStage.model_fields.keys()
        return self.model_copy(update={**shared, "stage": () if is_plain_grpo else (StoredStage(**keys),)})

    def with_stages(self, stages: Sequence[Stage]) -> "JobSettings":
        """Return the settings of a job that consists of these stages, in canonical form."""
        settings = self.for_stage(stages[0])
        if len(stages) == 1:
            return settings
        stored = tuple(StoredStage(**stage.model_dump()) for stage in stages)
        return settings.model_copy(update={"stage": stored, "steps": sum(stage.steps for stage in stages)})

    def most_tokens(self, limits: Limits) -> int:
        """Return the number of tokens that the job would train on if every rollout filled the context."""
        return sum(limits.most_tokens(stage.steps, stage.batch_size) for stage in self.stages)

    def applied_to(self, rules: Rules) -> Rules:
        """Return the evaluation's rules with the changes that this job makes for training.

        The `choices` are left out, so that the rubric sees a reply as it was written, and not the nearest choice.
        """
        system = rules.system if self.system_prompt is None else self.system_prompt
        return replace(rules, system=system, max_turns=self.max_turns, choices=())
