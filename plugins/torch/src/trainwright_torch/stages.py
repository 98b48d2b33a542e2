"""The keys of a `[[stage]]` table under the torch trainer. This module must not import torch.

A key that is not set is left out of the stored job, so that it does not change the job's hash.
"""

from pydantic import Field

from trainwright import GrpoStage, SftStage, Stage


def _is_unset(value: object) -> bool:
    return not value


class StoppableStage(Stage):
    """The keys that can end a stage of any method before its last step."""

    max_seconds: float | None = Field(
        default=None,
        gt=0,
        exclude_if=_is_unset,
        description="if the steps would take longer, the stage ends sooner and its learning rate decays faster",
    )
    stop_on_collapse: bool = Field(
        default=False,
        exclude_if=_is_unset,
        description="if true, the job fails as soon as the model has lost most of what it had learnt",
    )


class TorchSftStage(StoppableStage, SftStage):
    """Supervised fine-tuning."""


class TorchGrpoStage(StoppableStage, GrpoStage):
    """GRPO, with an optional penalty that keeps the model close to the weights that the stage began with."""

    kl_penalty: float = Field(
        default=0.0,
        ge=0,
        le=10,
        exclude_if=_is_unset,
        description="the weight of the KL divergence from the model at the start of the stage, such as 0.02",
    )
