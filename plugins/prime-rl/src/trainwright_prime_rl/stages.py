"""The keys of a `[[stage]]` table under the prime-rl trainer."""

from typing import Any

from pydantic import model_validator

from trainwright import GrpoStage, Recipe

SFT = "sft"


class PrimeRlGrpoStage(GrpoStage):
    """Reinforcement learning, in which the rollouts of one item are compared with each other."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_kl_penalty(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and "kl_penalty" in keys:
            raise ValueError(
                "prime-rl has no kl_penalty, because its GRPO keeps no reference model. Remove the key, or use the "
                "torch trainer. prime_rl.trainer.loss.kl_tau only keeps the model close to the one that sampled a batch"
            )
        return keys


def is_supervised(recipe: Recipe) -> bool:
    """Return whether the recipe of one stage is trained by `sft`, and not by `rl`."""
    return recipe.settings.stages[0].method == SFT
