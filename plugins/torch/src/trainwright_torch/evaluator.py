"""The evaluator `torch`."""

import contextlib
import shutil
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from trainwright import CallFormat, Evaluator, Limits, Model, Policy, Serving
from trainwright_torch.config import Runtime
from trainwright_torch.preflight import check_installation

_CONCURRENCY = 512
"""The number of items in progress. The sampler takes as many of them into its batch as fit in memory."""


class TorchEvaluator(Evaluator):
    """Serves a model for evaluation with greedy decoding, in the runner's own process."""

    name = "torch"
    Config = Runtime
    stays_warm = True

    def set_up(self) -> str:
        return check_installation(self.config)

    def check_model(self, model: Model, call_formats: Sequence[CallFormat]) -> Model:
        from trainwright_models import checked

        return checked(model, call_formats)

    @contextlib.asynccontextmanager
    async def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AsyncIterator[Serving]:
        """Load the model and yield a source of greedy policies.

        `adapter` is a folder with a PEFT adapter, a folder with a full model (which has a config.json), or None for
        the base model. Raises InfrastructureFault if the folder holds neither.
        """
        from trainwright_torch.devices import pick_device
        from trainwright_torch.model_cache import cached_learner
        from trainwright_torch.policy import SampledPolicy
        from trainwright_torch.sampler import Sampler

        is_full_model = adapter is not None and (adapter / "config.json").is_file()
        source = Model(name=str(adapter), dialect=model.dialect) if is_full_model else model
        runtime = self.config
        if runtime.dtype == "auto" and pick_device(runtime.device).type == "cpu":
            # Bfloat16 changes some replies, so an exported model would not repeat the score that it was given.
            runtime = runtime.model_copy(update={"dtype": "float32"})
        with cached_learner(source, runtime) as learner:
            if adapter and not is_full_model:
                learner.load_adapter(adapter, trainable=False)
            sampler = Sampler(learner)

            def greedy_policy() -> Policy:
                return SampledPolicy(
                    sampler, temperature=0, max_tokens=limits.max_tokens, context_tokens=limits.context_tokens
                )

            yield Serving(greedy_policy, concurrency=_CONCURRENCY, hardware=learner.describe_hardware())

    def merge(self, model: Model, adapter: Path, folder: Path) -> None:
        """Merge the adapter into the base model, and save the float32 result and its tokenizer in `folder`."""
        import peft
        import transformers

        from trainwright_models import load_network, load_tokenizer, network_folder

        # A 16-bit type would round much of a small LoRA update away.
        network = load_network(model, dtype="float32").network
        merged = peft.PeftModel.from_pretrained(network, adapter).merge_and_unload()
        generation_file = network_folder(model) / "generation_config.json"
        if generation_file.is_file():
            # Transformers refuses to save some generation configs that it loads, so the file is copied instead.
            merged.generation_config = transformers.GenerationConfig()
        merged.save_pretrained(folder, save_original_format="renamed_weights" not in model.fixes)
        if generation_file.is_file():
            shutil.copyfile(generation_file, folder / generation_file.name)
        load_tokenizer(model).save_pretrained(folder)
