"""Tells apart the three things that can be scored: a checkpoint, a registered agent and a baseline."""

import contextlib
from collections.abc import AsyncIterator

from trainwright import Checkpoint, Engine, Registry
from trainwright_evidence import random_search
from trainwright_evidence.agents import LoadedAgent, is_registered_agent, load_agent
from trainwright_evidence.fixed_job import FixedJob
from trainwright_evidence.random_search import RandomSearch

Player = LoadedAgent | FixedJob | RandomSearch


def is_checkpoint_name(name: str, registry: Registry) -> bool:
    """Return whether a name refers to neither a baseline nor a registered agent."""
    is_baseline = name == FixedJob.name or name.startswith(random_search.PREFIX)
    return not is_baseline and not is_registered_agent(name, registry)


def resolve_player(engine: Engine, player: str | Checkpoint) -> str | Checkpoint:
    """Look up a checkpoint's name, and return any other name as it is. Raises TrainwrightError for a wrong name."""
    if isinstance(player, str) and player.startswith(random_search.PREFIX):
        random_search.jobs_in(player)
    if isinstance(player, str) and is_checkpoint_name(player, engine.registry):
        return engine.checkpoint(player)
    return player


@contextlib.asynccontextmanager
async def load_player(engine: Engine, player: str | Checkpoint) -> AsyncIterator[Player]:
    """Yield the baseline, the registered agent or the checkpoint that `player` names."""
    player = resolve_player(engine, player)
    if player == FixedJob.name:
        yield await FixedJob.choose(engine)
    elif isinstance(player, str) and player.startswith(random_search.PREFIX):
        yield RandomSearch(engine, player)
    else:
        async with load_agent(engine, player) as agent:
            yield agent
