"""The evaluator `vllm`.

Every command imports this module to register the plugin, so each method imports the heavier modules that it needs.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from trainwright import CallFormat, ConfigError, Evaluator, Limits, Model, Serving, download_model
from trainwright_models import CONVERTED_WEIGHTS, checked
from trainwright_prime_rl.config import VllmConfig


class VllmEvaluator(Evaluator):
    """Scores a model on one GPU, with a vLLM server that is started for each evaluation."""

    name = "vllm"
    Config = VllmConfig

    def identity(self) -> dict[str, Any]:
        """Return the name and version, and the batching settings if they can change a reply."""
        identity = {"name": self.name, "version": self.version}
        # With batch-invariant kernels, a reply does not depend on what else is being served.
        if not self.config.batch_invariant:
            identity |= self.config.model_dump(exclude={"start_seconds"})
        return identity

    def set_up(self) -> str:
        """Install prime-rl, which includes vLLM, if it is missing. Test it on one GPU and describe it in one line.

        Raises InfrastructureFault if this machine cannot run vLLM.
        """
        from trainwright_prime_rl.installation import prepare_installation

        return prepare_installation(gpu_count=1).describe()

    def check_model(self, model: Model, call_formats: Sequence[CallFormat]) -> Model:
        """Check the model. vLLM and prime-rl load its files themselves, so those must need no conversion."""
        model = checked(model, call_formats)
        if set(model.fixes) & set(CONVERTED_WEIGHTS):
            raise ConfigError(
                f"{model.name} is an adapter or has renamed weights, which only the torch trainer and evaluator can "
                "load. Use those, or save a merged model with save_pretrained"
            )
        return model

    @contextlib.asynccontextmanager
    async def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AsyncIterator[Serving]:
        """Serve a model until the `async with` block ends.

        `adapter` holds a PEFT adapter or a whole trained model. If it is None, the base model is served.
        Raises InfrastructureFault if the adapter does not fit the model, or if the server fails.
        """
        from trainwright_prime_rl.completions import policy_factory
        from trainwright_prime_rl.installation import prepare_installation
        from trainwright_prime_rl.vllm_server import run_vllm_server

        installation = prepare_installation(gpu_count=1)
        base_weights = download_model(model)
        async with run_vllm_server(installation, base_weights, adapter, limits, self.config) as (client, served_name):
            new_policy = policy_factory(client, served_name, base_weights, limits)
            yield Serving(new_policy, self.config.concurrency, installation.hardware)
