"""The inner trainer `torch`. The training loop itself is in `inner_loop`, which imports torch."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path

from trainwright import InnerTrainer, JobSize, Limits, Model, Option, Recipe, Training
from trainwright_torch.config import Runtime
from trainwright_torch.options import job_options
from trainwright_torch.preflight import check_installation
from trainwright_torch.stages import TorchGrpoStage, TorchSftStage

_BYTES_A_TRAINED_VALUE = 32
"""This covers the value, its gradient, Adam's two moments, and the fused copies of the value and the gradient."""
_GB_FOR_CUDA = 1.5


class TorchTrainer(InnerTrainer):
    """Trains a LoRA adapter for the small model with SFT and GRPO, in the runner's own process, on one device."""

    name = "torch"
    Config = Runtime
    stays_warm = True
    methods = {"sft": TorchSftStage, "grpo": TorchGrpoStage}
    max_stages = 8
    resumes = True

    def job_options(self, limits: Limits) -> Mapping[str, Option]:
        return job_options(limits)

    def job_size(self, recipe: Recipe, *, largest: bool = False) -> JobSize:
        """Passes are sized from the memory that is free, so beyond the weights only one rollout has to fit."""
        from trainwright_models import model_size

        size = model_size(recipe.model)
        rank = recipe.limits.max_lora_rank if largest else recipe.options["trainer.model.lora.rank"]
        adapter = rank * size.lora_parameters_per_rank
        # A job's rollouts may be far shorter than the context, so only the largest job is taken to fill it.
        values = size.parameters + (recipe.limits.context_tokens * size.activations_per_token if largest else 0)
        gigabytes = (values * (4 if self.config.dtype == "float32" else 2) + adapter * _BYTES_A_TRAINED_VALUE) / 1e9
        return JobSize(math.ceil(gigabytes + _GB_FOR_CUDA), 4 * adapter / 1e9)

    def set_up(self) -> str:
        return check_installation(self.config)

    def prepare(self, model: Model) -> None:
        """Load the base model, or take it from this process's cache. `train` returns the model to the cache.

        Raises InfrastructureFault if the device is missing, and ConfigError if the model cannot be loaded whole.
        """
        from trainwright_torch.model_cache import cached_learner

        self._cleanup = contextlib.ExitStack()
        self._learner = self._cleanup.enter_context(cached_learner(model, self.config))

    async def train(self, training: Training, adapter: Path) -> None:
        """Train the job and save its LoRA adapter in the folder `adapter`.

        Raises JobFault if training diverges or runs out of memory.
        """
        from trainwright_torch import inner_loop

        # The trainer gives up its reference, so that the model's memory is freed when the cache evicts the model.
        learner = self._learner
        del self._learner
        with self._cleanup:
            await inner_loop.train(learner, training, adapter)
