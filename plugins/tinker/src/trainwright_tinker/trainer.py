"""The `OuterTrainer` that the plugin registers."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from trainwright import Check, Checkpoint, ConfigError, Engine, OuterTrainer, Policy, Profile, Range
from trainwright_tinker import prediction
from trainwright_tinker.account import check_key, prices_of
from trainwright_tinker.config import TinkerConfig
from trainwright_tinker.pointers import remote_path

_FAMILIES = ("calc_chain", "persona_hops", "unit_ladder", "ledger_audit", "meeting_slot")


class TinkerTrainer(OuterTrainer):
    """Trains a LoRA adapter for the agent on Tinker."""

    name = "tinker"
    Config = TinkerConfig
    config: TinkerConfig
    defaults = {"tasks": tuple(f"{name}:standard" for name in _FAMILIES), "held_out": ("triage:standard",), "steps": 54}
    smoke = {"groups": 1, "group_size": 2, "max_steps_off_policy": 0}
    free_on_resume = ("base_url", "usd_per_million", "storage_usd_per_gb_month", "timeout_seconds", "retries")
    fixed_on_warm_start = ("model", "lora_rank")
    needs_frozen_baselines = True

    def episodes_per_step(self) -> int:
        return self.config.groups * self.config.group_size

    def episodes_per_group(self) -> int:
        return self.config.group_size

    def predict_episode_usd(self, prompt_tokens: int, jobs: int) -> Range | None:
        try:
            return prediction.episode_usd(self.config, prices_of(self.config), prompt_tokens, jobs)
        except ConfigError:  # The prices are not known.
            return None

    def predict_storage_usd(self, steps: int) -> Range:
        return prediction.storage_usd(self.config, steps)

    async def diagnose(self, *, quick: bool) -> Sequence[Check]:
        from trainwright_tinker.diagnosis import check_model_name, check_service

        check_model_name(self.config)
        return () if quick else [await check_service(self.config)]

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

        from trainwright_tinker.calls import as_infrastructure_fault
        from trainwright_tinker.export import download_as_peft
        from trainwright_tinker.nonblocking import run_in_daemon_thread

        path = remote_path(checkpoint, "state")
        with as_infrastructure_fault(f"export {checkpoint.name} from {path}"):
            await run_in_daemon_thread(lambda: download_as_peft(self.config, path, folder))
        return self.config.profile()
