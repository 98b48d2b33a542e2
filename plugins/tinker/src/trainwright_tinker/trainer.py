"""The `OuterTrainer` that the plugin registers."""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from trainwright import Checkpoint, Engine, OuterTrainer, Policy, Profile
from trainwright_tinker.account import check_key, prices_of
from trainwright_tinker.config import TinkerConfig

_FAMILIES = ("calc_chain", "persona_hops", "unit_ladder", "ledger_audit", "meeting_slot")


class TinkerTrainer(OuterTrainer):
    """Trains a LoRA adapter for the agent on Tinker."""

    name = "tinker"
    Config = TinkerConfig
    config: TinkerConfig
    defaults = {"tasks": tuple(f"{name}:standard" for name in _FAMILIES), "held_out": ("triage:standard",), "steps": 54}
    smoke = {"groups": 1, "group_size": 2, "max_steps_off_policy": 0}
    free_on_resume = ("base_url", "usd_per_million")
    fixed_on_warm_start = ("model", "lora_rank")
    needs_frozen_baselines = True

    def episodes_per_step(self) -> int:
        return self.config.groups * self.config.group_size

    def check(self) -> None:
        """Check the setup before any money is spent.

        Raise ConfigError if the API key, the prices or a supported renderer is missing. Raise InfrastructureFault if
        the tokenizer cannot be loaded.
        """
        check_key()
        prices_of(self.config)

        from trainwright_tinker.chat import load_renderer

        load_renderer(self.config)

    async def train(self, engine: Engine) -> None:
        """Run the remaining steps, and score every checkpoint that still needs a held-out score."""
        if len(engine.run.steps) < engine.run.total_steps or engine.run.held_out:
            from trainwright_tinker.loop import train

            await train(engine, self.config)

    @contextlib.asynccontextmanager
    async def serve(self, engine: Engine, checkpoint: Checkpoint) -> AsyncIterator[Callable[[int], Policy]]:
        """Yield a function that makes policies which sample from a checkpoint. The function ignores its seed."""
        self.check()

        from trainwright_tinker.service import connect

        async with connect(self.config) as service:
            completer = await service.load_completer(checkpoint)
            yield lambda seed: service.make_policy(completer)

    async def export(self, engine: Engine, checkpoint: Checkpoint, folder: Path) -> Profile:
        """Download a checkpoint into `folder` as a PEFT adapter, and return the profile that it was trained with."""
        check_key()

        from trainwright_tinker.service import export_adapter

        await export_adapter(self.config, checkpoint, folder)
        return self.config.profile()
