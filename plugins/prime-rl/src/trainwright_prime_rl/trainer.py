"""The inner trainer `prime-rl`.

Every command imports this module to register the plugin, so each method imports the heavier modules that it needs.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwright import (
    InfrastructureFault,
    InnerTrainer,
    JobSize,
    Limits,
    Model,
    Option,
    Recipe,
    SftStage,
    Training,
    download_model,
)
from trainwright_models import model_size
from trainwright_prime_rl.config import Startup
from trainwright_prime_rl.options import job_options
from trainwright_prime_rl.rl_config import needs_qwen3_renderer, uses_lora
from trainwright_prime_rl.stages import SFT, PrimeRlGrpoStage, is_supervised

_GB_FOR_ACTIVATIONS = 3
"""prime-rl recomputes activations and offloads the rest, so this depends little on the context."""


class PrimeRlTrainer(InnerTrainer):
    """Trains a job with prime-rl's `sft` and `rl` commands, on one GPU for sampling and one for training."""

    name = "prime-rl"
    Config = Startup
    methods = {SFT: SftStage, "grpo": PrimeRlGrpoStage}
    max_stages = 8
    resumes = True
    ceilings = {"max_temperature": 2.0, "max_lora_rank": 512}
    gpus = 2

    def job_options(self, limits: Limits) -> Mapping[str, Option]:
        return job_options(limits)

    def identity(self) -> dict[str, Any]:
        """Return only the name and version, because `start_seconds` cannot change a result."""
        return {"name": self.name, "version": self.version}

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise InfrastructureFault if prime-rl would have to parse other calls than Qwen3's, or correct a template."""
        from trainwright_prime_rl.checkpoints import read_json

        if all(map(is_supervised, recipe.stages())):
            return
        model = recipe.model
        if needs_qwen3_renderer(recipe):
            architecture = read_json(download_model(model, weights=False) / "config.json").get("model_type")
            if (architecture, model.call_format) != ("qwen3", "qwen_json"):
                raise InfrastructureFault(
                    f'prime-rl trains the native dialect only on Qwen3. Set dialect = "compact" for {model.name}'
                )
        if fixes := set(model.fixes) - {"soft_cap"}:
            raise InfrastructureFault(
                f"prime-rl would sample {model.name} without the corrections that it is scored with "
                f"({', '.join(sorted(fixes))}). Use the torch trainer, or only sft stages"
            )

    def job_size(self, recipe: Recipe, *, largest: bool = False) -> JobSize:
        """prime-rl holds weights in float32. A trained weight also has a gradient and Adam's two moments."""
        size = model_size(recipe.model)
        if largest or not uses_lora(recipe):  # Any job may turn LoRA off.
            memory_bytes, saved_bytes = 16 * size.parameters, 2 * size.parameters
        else:
            adapter = recipe.options["trainer.model.lora.rank"] * size.lora_parameters_per_rank
            memory_bytes, saved_bytes = 4 * size.parameters + 16 * adapter, 4 * adapter
        return JobSize(math.ceil(memory_bytes / 1e9 + _GB_FOR_ACTIVATIONS), saved_bytes / 1e9)

    def set_up(self) -> str:
        """Install prime-rl if it is missing, test it on the GPUs, and return a one-line description of it.

        Raises InfrastructureFault if this machine cannot run prime-rl.
        """
        from trainwright_prime_rl.installation import prepare_installation

        return prepare_installation(self.gpus).describe()

    def prepare(self, model: Model) -> None:
        """Set up prime-rl and download the base model. Raises InfrastructureFault if the machine is unsuitable."""
        from trainwright_prime_rl.installation import prepare_installation

        self._installation = prepare_installation(self.gpus)
        self._base_weights = download_model(model)

    async def train(self, training: Training, adapter: Path) -> None:
        """Run prime-rl, and save the PEFT adapter in `adapter`. A job without LoRA saves the whole model there."""
        from trainwright_prime_rl.checkpoints import check_target_modules
        from trainwright_prime_rl.stage_sequence import StageSequence

        check_target_modules(self._base_weights, training.recipe)
        await StageSequence(self._installation, self._base_weights, training, self.config.start_seconds).run(adapter)

    def export(self, recipe: Recipe, folder: Path) -> None:
        """Write the job to `folder` in a form that prime-rl runs without Trainwright."""
        from trainwright_prime_rl.export import export_job

        export_job(recipe, folder)
