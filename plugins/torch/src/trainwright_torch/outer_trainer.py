"""The outer trainer `local`. The training loop itself is in `outer_loop`, which imports torch."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from trainwright import Check, Checkpoint, Engine, Model, OuterTrainer, Policy, Profile, Range, locate_model
from trainwright_torch.config import OuterConfig


class LocalOuterTrainer(OuterTrainer):
    """Trains a Hugging Face model as the agent on this machine, with LoRA.

    A new run first imitates random jobs: those of the `search` agent, which comes from the trainwright-agents package,
    or points of the `[grid]` table.
    """

    name = "local"
    Config = OuterConfig
    defaults = {"max_job_steps": 4}
    smoke = {"groups": 1, "group_size": 2}
    free_on_resume = ("device",)
    fixed_on_warm_start = ("model", "lora_rank")

    def episodes_per_step(self) -> int:
        return int(self.config.groups * self.config.group_size)

    def episodes_per_group(self) -> int:
        return int(self.config.group_size)

    def predict_episode_usd(self, prompt_tokens: int, jobs: int) -> Range:
        return Range.exactly(0)

    async def diagnose(self, *, quick: bool) -> Sequence[Check]:
        from trainwright_models import load_config

        model = Model(name=locate_model(self.config.model, Path()), dialect="compact")
        config = await asyncio.to_thread(load_config, model)
        return [Check("outer model", True, f"{self.config.model} is a {config.model_type} model")]

    async def train(self, engine: Engine) -> None:
        """Run the remaining steps of `engine.run`, saving a checkpoint after each step.

        Raises TrainwrightError if training diverges or if no episode of a step gets a reward.
        """
        from trainwright_torch.outer_loop import OuterLoop

        await OuterLoop(engine, self.config).train()

    @contextlib.asynccontextmanager
    async def serve(self, engine: Engine, checkpoint: Checkpoint) -> AsyncIterator[Callable[[int], Policy]]:
        """Load a checkpoint, and yield a function that makes one episode's policy from a seed."""
        from trainwright_torch.agent import AgentPolicy, allowed_replies, load_agent
        from trainwright_torch.sampler import Sampler

        learner = await load_agent(engine, self.config)
        learner.load_adapter(checkpoint.path, trainable=False)
        sampler, replies = Sampler(learner, threaded=True), allowed_replies(engine, learner, self.config)
        yield lambda seed: AgentPolicy(sampler, self.config, seed, replies, greedy=self.config.greedy_when_scored)

    async def export(self, engine: Engine, checkpoint: Checkpoint, folder: Path) -> Profile:
        """Copy the checkpoint's PEFT adapter, without its optimizer state, and return the agent's profile."""
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            shutil.copyfile(checkpoint.path / name, folder / name)
        config: OuterConfig = self.config
        return config.profile(await engine.model(config.model))
