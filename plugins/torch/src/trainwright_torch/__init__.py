"""Inner trainer `torch`, evaluator `torch` and outer trainer `local`. Torch is imported only when one runs."""

import contextlib
import shutil
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from trainwright import (
    Checkpoint,
    Engine,
    Evaluator,
    InnerTrainer,
    Limits,
    Model,
    OuterTrainer,
    Policy,
    Profile,
    Serving,
    Training,
    download_model,
    hookimpl,
)
from trainwright_torch.config import OuterConfig, Runtime

_OPTIMIZER_KEYS = ("lr", "weight_decay", "max_norm", "betas1", "betas2", "momentum", "nesterov")


class TorchTrainer(InnerTrainer):
    name = "torch"
    Config = Runtime
    stays_warm = True
    honours = {
        "trainer.optim.type": ("adamw", "sgd"),
        **{f"trainer.optim.{key}": None for key in _OPTIMIZER_KEYS},
        **{f"trainer.scheduler.{key}": None for key in ("type", "warmup_steps", "decay_steps", "min_lr")},
        "trainer.model.lora.rank": None,
        "trainer.model.lora.alpha": None,
        "orchestrator.algo.type": ("grpo",),
        "orchestrator.train.sampling.temperature": None,
        "orchestrator.train.sampling.max_completion_tokens": None,
    }

    def set_up(self) -> str:
        return _check_device(self.config)

    def prepare(self, model: Model) -> None:
        from trainwright_torch.shelf import borrowed

        self._loan = contextlib.ExitStack()
        self._learner = self._loan.enter_context(borrowed(model, self.config))

    async def train(self, training: Training, adapter: Path) -> None:
        from trainwright_torch import inner

        with self._loan:
            await inner.train(vars(self).pop("_learner"), training, adapter)


class TorchEvaluator(Evaluator):
    name = "torch"
    Config = Runtime
    stays_warm = True

    def set_up(self) -> str:
        return _check_device(self.config)

    @contextlib.asynccontextmanager
    async def serve(self, model: Model, adapter: Path | None, limits: Limits) -> AsyncIterator[Serving]:
        from trainwright_torch.policy import SampledPolicy
        from trainwright_torch.sampler import Sampler
        from trainwright_torch.shelf import borrowed

        whole = adapter is not None and (adapter / "config.json").is_file()
        source = Model(name=str(adapter), dialect=model.dialect) if whole else model
        with borrowed(source, self.config) as learner:
            if adapter and not whole:
                learner.load_adapter(adapter, trainable=False)
            sampler, context = Sampler(learner), limits.context_tokens
            yield Serving(
                lambda: SampledPolicy(sampler, temperature=0, max_tokens=limits.max_tokens, context=context),
                concurrency=learner.rollouts_at_once,
                hardware=learner.hardware(),
            )

    def merge(self, model: Model, adapter: Path, folder: Path) -> None:
        import peft
        import transformers

        transformers.logging.disable_progress_bar()
        source = download_model(model)
        # Sixteen bits would round much of a small update away.
        network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        peft.PeftModel.from_pretrained(network, adapter).merge_and_unload().save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)


class LocalOuterTrainer(OuterTrainer):
    name = "local"
    Config = OuterConfig
    defaults = {"max_job_steps": 4}
    smoke = {"groups": 1, "group_size": 2}
    free_on_resume = ("device",)
    fixed_on_warm_start = ("model", "lora_rank")

    def episodes_per_step(self) -> int:
        return int(self.config.groups * self.config.group_size)

    async def train(self, engine: Engine) -> None:
        from trainwright_torch.outer import OuterLoop

        await OuterLoop(engine, self.config).train()

    @contextlib.asynccontextmanager
    async def serve(self, engine: Engine, checkpoint: Checkpoint) -> AsyncIterator[Callable[[int], Policy]]:
        from trainwright_torch.agent import AgentPolicy, load_agent
        from trainwright_torch.sampler import Sampler

        learner = await load_agent(engine, self.config)
        learner.load_adapter(checkpoint.path, trainable=False)
        sampler = Sampler(learner, threaded=True)
        yield lambda seed: AgentPolicy(sampler, self.config, seed)

    async def export(self, engine: Engine, checkpoint: Checkpoint, folder: Path) -> Profile:
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            shutil.copyfile(checkpoint.path / name, folder / name)
        config: OuterConfig = self.config
        return config.profile(await engine.model(config.model))


def _check_device(runtime: Runtime) -> str:
    from trainwright_torch.learner import check_device

    return check_device(runtime.device)


@hookimpl
def register_inner_trainers(register: Callable[[Any], None]) -> None:
    register(TorchTrainer)


@hookimpl
def register_evaluators(register: Callable[[Any], None]) -> None:
    register(TorchEvaluator)


@hookimpl
def register_outer_trainers(register: Callable[[Any], None]) -> None:
    register(LocalOuterTrainer)
