"""An agent by the name that a person gives it: a registered one, or a checkpoint."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from trainwright.engine import Engine
from trainwright.errors import ConfigError, OverBudget
from trainwright.inputs.tables import validate
from trainwright.outer.checkpoints import Checkpoint
from trainwright.records.episode import Episode
from trainwright.registry import Registry
from trainwright.rollout.digest import derive_seed, digest
from trainwright.rollout.messages import Policy
from trainwright.tasks.task import Task

_AT_ONCE = 120


def is_registered(name: str, registry: Registry) -> bool:
    """Such as `search`, or `openai:MODEL`."""
    return any(entry.name == name.partition(":")[0] for entry in registry.entries("agent"))


@dataclass(frozen=True)
class Player:
    name: str
    _engine: Engine
    _policy: Callable[[Task, int], Policy]
    _lasting: bool
    """Whether the name will always mean this agent. An endpoint's model can be replaced under its name."""
    _room: asyncio.Semaphore

    async def play(self, task: Task, index: int, training_seed: int | None = None) -> Episode:
        """Episodes with one index have the same seeds, whichever agent plays them."""
        engine, settings = self._engine, self._engine.settings
        seed = derive_seed("evaluation", settings.seed, task.name, index)
        shared = seed if training_seed is None else training_seed
        async with self._room:
            key = None
            if self._lasting:
                ground = [baseline.key for baseline in await engine.baselines(task)]
                rules = settings.model_dump(mode="json", include={"episode", "reward", "inner"})
                limits = settings.budget.model_dump(include={"episode_usd", "episode_tokens"})
                key = digest(self.name, task.model_dump(), seed, shared, ground, rules, limits)
            return await engine.run_episode(task, self._policy(task, seed), shared, key=key)


@contextlib.asynccontextmanager
async def player(engine: Engine, agent: str | Checkpoint) -> AsyncIterator[Player]:
    room = asyncio.Semaphore(_AT_ONCE)
    if isinstance(agent, str) and is_registered(agent, engine.registry):
        name, _, model = agent.partition(":")
        plugin, chosen = engine.registry.get("agent", name), engine.settings.agent
        if model and "model" not in plugin.Config.model_fields:
            raise ConfigError(f"{agent}: the agent {name} has no model")
        table = (chosen.model_extra or {} if chosen.type == name else {}) | ({"model": model} if model else {})
        maker = plugin(validate(plugin.Config, table, lambda _: agent))
        yield Player(agent, engine, lambda task, seed: maker.policy(engine.family(task), task, seed), False, room)
    else:
        checkpoint = engine.checkpoint(agent) if isinstance(agent, str) else agent
        async with engine.serve(checkpoint) as policy:
            yield Player(checkpoint.name, engine, lambda _, seed: policy(seed), True, room)


def refuse_if_capped(episodes: list[Episode]) -> None:
    """The episodes that a cap lets through are the cheap and quick ones, so their mean would be a false score."""
    if cap := next((episode.error for episode in episodes if episode.status == "over_budget"), None):
        raise OverBudget(f"{cap}. Raise the cap and run this again: finished jobs are kept")
