"""The config tables of this package's plugins. This module must not import torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trainwright import Model, Profile, Table


class Runtime(Table):
    """Where a model runs, and in which precision. It is the config of the `torch` trainer and evaluator."""

    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """The torch device. `auto` takes the first that is available of CUDA, MPS and the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of the base weights.

    `auto` is bfloat16 on a CUDA GPU that supports it natively, and for training on a CPU that has bfloat16
    instructions if the model was saved in that type. Otherwise it is float32.
    """


class OuterConfig(Runtime):
    """The config of the outer trainer `local`.

    The `warm_start_*` keys configure the supervised imitation of random jobs that precedes a new run. A run
    that starts from a checkpoint (`outer.start_from`) skips the imitation.
    """

    model: str = Field(default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """The agent's base model: a Hugging Face id or a folder."""
    groups: int = Field(default=1, ge=1, le=256)
    """The number of GRPO groups in one outer step."""
    group_size: int = Field(default=4, ge=2, le=256)
    """The number of episodes in a group. They share a task and a training seed."""
    learning_rate: float = Field(default=2e-4, gt=0, le=1)
    """AdamW's learning rate for the outer steps."""
    method: Literal["grpo", "best_of_group"] = "grpo"
    """How the agent learns. `best_of_group` is supervised training on the best episode of each group."""
    updates_per_step: int = Field(default=1, ge=1, le=1000)
    """The number of optimizer updates on each step's episodes. Over these, the learning rate decays linearly."""
    entropy_bonus: float = Field(default=0.0, ge=0, le=1)
    """The reward that training adds for each nat of an episode's surprise, which keeps the agent trying other jobs."""
    max_kl: float = Field(default=0.5, ge=0)
    """The most that one step may change the agent, as a KL divergence in nats for an episode.

    A larger change is halved until it fits. With 0, steps are not checked.
    """
    temperature: float = Field(default=1.0, gt=0, le=10)
    """The agent's sampling temperature."""
    greedy_when_scored: bool = False
    """Whether `evaluate` and `compare` take the agent's likeliest reply, and not a sample."""
    lora_rank: int = Field(default=8, ge=1, le=1024)
    """The rank of the agent's LoRA adapter. LoRA's alpha is four times the rank."""
    max_tokens: int = Field(default=48, ge=1)
    """The most tokens in one reply of the agent."""
    max_turns: int = Field(default=8, ge=1)
    """The most replies in one episode."""
    context_tokens: int = Field(default=2048, ge=32)
    """The most tokens in a whole episode, prompts included."""
    brief: bool = True
    """Whether the agent gets a short prompt and a starter workspace.

    With `false`, it gets the full instructions and a blank workspace, so raise the three limits above.
    """
    interface: Literal["files", "hyperparameters"] = "files"
    """How the agent writes a job.

    With `hyperparameters`, it is shown the task's facts, and it chooses the stages, steps, learning rate, rank and
    rubric weight in one call. With `files`, it edits the workspace.
    """
    keep_to_grid: bool = False
    """Whether the agent can write only the points of `[grid]`. This needs `interface = "hyperparameters"`.

    It then has one turn, and cannot make a malformed call, so all that it learns is which job to choose.
    """
    warm_start_steps: int = Field(default=30, ge=0)
    """The number of steps in which a new agent imitates the `search` agent, or random points of `[grid]`.

    A run that starts from a checkpoint skips them.
    """
    warm_start_batch: int = Field(default=4, ge=1, le=256)
    """The number of demonstration episodes in one imitation step."""
    warm_start_learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """The learning rate of the first imitation step. It decays linearly towards zero."""

    @model_validator(mode="after")
    def _check_interface(self) -> Self:
        if self.keep_to_grid and self.interface != "hyperparameters":
            raise ValueError('keep_to_grid needs interface = "hyperparameters"')
        return self

    def profile(self, model: Model) -> Profile:
        """Return the profile that tells the engine how to prompt `model` as the agent."""
        return Profile(
            name="local",
            model=model.name,
            dialect=model.dialect,
            brief=self.brief,
            interface=self.interface,
            workspace="starter" if self.brief else "blank",
            max_turns=1 if self.keep_to_grid else self.max_turns,
        )
