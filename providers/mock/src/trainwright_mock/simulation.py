"""The command `simulate`, which rehearses the configured run on the mock cloud, without any key."""

import asyncio
import shutil
import time
import types
from typing import Any

import click
from pydantic import Field

from trainwright import (
    ConfigError,
    Engine,
    Episode,
    OuterSelection,
    OuterTrainer,
    Payer,
    Progress,
    ProviderSelection,
    Register,
    Registry,
    Settings,
    Table,
    Task,
    hookimpl,
    write_atomically,
)
from trainwright.commands import (
    CommandContext,
    estimate_report,
    format_usd,
    seed_option,
    setting_option,
    shared_options,
    task_options,
)
from trainwright_fleet import FleetConfig, Rung
from trainwright_mock.config import GpuType, MockConfig

_FOLDER = "simulation"
_MARKER = ".simulation"
_AGENT = "search"
_SPEED = 100_000


class SimulatedTrainer(OuterTrainer):
    """Plays as many episodes as the real outer trainer would, with a scripted agent, and learns nothing."""

    name = "simulated"

    class Config(Table):
        episodes_per_step: int = Field(ge=1)
        group_size: int = Field(ge=1)
        usd_per_episode: float = Field(ge=0)
        """What the real agent is expected to cost. It is booked as simulated, so that the caps count it."""

    async def train(self, engine: Engine) -> None:
        run = engine.run
        groups_per_step = max(1, self.config.episodes_per_step // self.config.group_size)
        started = time.monotonic()
        for step in range(1, run.total_steps + 1):
            groups = [run.group(step * groups_per_step + index) for index in range(groups_per_step)]
            episodes = await self._play(engine, groups, step)
            run.record_step(episodes, held_out=await self._play(engine, run.held_out_at(step), step))
            seconds_left = (time.monotonic() - started) * (run.total_steps - step) / step
            progress = Progress(
                stage="finished outer step", step=step, steps=run.total_steps, seconds_left=seconds_left
            )
            engine.on_progress("", progress)

    async def _play(self, engine: Engine, groups: list[tuple[Task, int]], step: int) -> list[Episode]:
        slots = [group for group in groups for _ in range(self.config.group_size)]
        if usd := len(slots) * self.config.usd_per_episode:
            engine.home.ledger.add("agent", usd, Payer(run=engine.run.id, step=step), simulated=True)
        return await asyncio.gather(
            *(
                engine.run_episode(task, engine.policy(task, engine.run.seed(step, index), _AGENT), seed)
                for index, (task, seed) in enumerate(slots)
            )
        )


@click.command()
@setting_option("--steps", "outer.steps", "The step at which to stop.", type=int)
@task_options
@seed_option
@shared_options
@click.pass_obj
def simulate(context: CommandContext) -> None:
    """Rehearse a training run on a simulated cloud.

    This plays the run that `train` would play with your settings, and prints the estimate beside the simulated bill. It
    needs no key, and costs nothing.
    """
    real = context.settings()
    settings = real.model_copy(update={"home": real.home.expanduser() / _FOLDER, "provider": _mock_provider(real)})
    if (settings.home / _MARKER).exists():  # This is the previous simulation.
        shutil.rmtree(settings.home)
    elif settings.home.exists():
        raise ConfigError(f"{settings.home} holds something else than a simulation: move it, or choose another --home")
    write_atomically(settings.home / _MARKER, "")
    estimate, run, bill = context.run(_estimate_and_train, settings, many=True)
    text = f"The simulated run cost {format_usd(bill)}. To see it, run `trainwright costs --home {settings.home}`."
    report = {"estimate": estimate, "run": run, "simulated_usd": bill, "home": str(settings.home)}
    context.emit(report, f"{estimate_report(estimate)}\n\n{text}")


async def _estimate_and_train(engine: Engine) -> tuple[dict[str, Any], dict[str, Any], float]:
    estimate, settings = await engine.estimate(), engine.settings
    plugin = engine.registry.get("outer_trainer", settings.outer.type)
    trainer = plugin(settings.config_for(plugin, "outer"))
    outer = OuterSelection.model_validate(
        settings.outer.model_dump(
            include={"tasks", "held_out", "steps", "held_out_every", "max_job_steps", "training_seed"}
        )
        | {
            "type": SimulatedTrainer.name,
            "episodes_per_step": trainer.episodes_per_step(),
            "group_size": trainer.episodes_per_group() or trainer.episodes_per_step(),
            "usd_per_episode": (estimate["usd"]["agent"] or 0) / (estimate["episodes"] + estimate["held_out_episodes"]),
        }
    )
    registry = Registry([types.SimpleNamespace(register_outer_trainers=_register_simulated_trainer)])
    async with Engine(
        settings.model_copy(update={"outer": outer}), registry=registry, on_progress=engine.on_progress
    ) as rehearsal:
        run = await rehearsal.train()
    return estimate, run, engine.home.ledger.total_usd(simulated=True)


@hookimpl(specname="register_outer_trainers")
def _register_simulated_trainer(register: Register) -> None:
    register(SimulatedTrainer)


def _mock_provider(settings: Settings) -> ProviderSelection:
    """Return the mock's table, with the ladder and the other keys of the pool that the real provider has."""
    if settings.provider.type == "mock":
        return settings.provider
    table = {key: value for key, value in settings.provider.model_dump().items() if key in FleetConfig.model_fields}
    gpus = dict(MockConfig().gpus)
    for rung in (Rung(**written) for written in table.get("ladder", ())):
        if rung.gpu in gpus:
            continue
        if rung.max_usd_per_hour is None:
            raise ConfigError(f"the mock has no price for {rung.gpu}: give its rung a max_usd_per_hour to use instead")
        gpus[rung.gpu] = GpuType(usd_per_hour=rung.max_usd_per_hour / rung.count, memory_gb=80)
    own = {"type": "mock", "seed": settings.seed, "speed": _SPEED}
    return ProviderSelection.model_validate(
        table | own | {"gpus": {name: gpu.model_dump() for name, gpu in gpus.items()}}
    )
