"""Loads a registered agent or a checkpoint by name, and runs the episodes that it is scored on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any

from trainwright import (
    Agent,
    AgentSelection,
    Checkpoint,
    ConfigError,
    Engine,
    Episode,
    OverBudget,
    Policy,
    Registry,
    Task,
    derive_seed,
    digest,
    get_logger,
    profile_of,
)
from trainwright_evidence.shuffled_facts import with_shuffled_facts

MAX_CONCURRENT_EPISODES = 120


class LoadedAgent:
    """An agent that is ready to play episodes. No episode of a model is paid for twice in a home.

    `config` holds the settings that, together with `name`, decide how the agent behaves.
    """

    def __init__(
        self,
        name: str,
        engine: Engine,
        make_policy: Callable[[Task, int], Policy],
        config: Mapping[str, Any] | None,
        max_concurrent_episodes: int | None = None,
    ) -> None:
        self.name = name
        self.reused = 0
        """The number of episodes that an earlier command had finished."""
        self._identity: object = name if config is None else [name, dict(config)]
        self._engine = engine
        self._make_policy = make_policy
        self._slots = asyncio.Semaphore(max_concurrent_episodes or MAX_CONCURRENT_EPISODES)
        self._fact_sources: Sequence[Task] = ()

    def shuffle_facts_among(self, tasks: Sequence[Task]) -> None:
        """From now on, show the agent the facts of a random one of these tasks."""
        self.name += " with shuffled facts"
        self._identity = [self._identity, "shuffled facts", [task.model_dump() for task in tasks]]
        self._fact_sources = tasks

    async def run_episode(self, task: Task, index: int, training_seed: int | None = None) -> Episode:
        """Run the episode with this index. Its seeds are the same for every agent, so that episodes can be paired."""
        agent_seed = episode_seed(self._engine, task, index)
        if training_seed is None:
            training_seed = agent_seed
        async with self._slots:
            policy, key = self._make_policy(task, agent_seed), None
            if self._fact_sources:
                policy = await with_shuffled_facts(self._engine, policy, task, self._fact_sources, agent_seed)
            if not profile_of(policy).scripted:  # A script costs nothing, and its jobs are stored anyway.
                key = await episode_key(self._engine, self._identity, task, agent_seed, training_seed)
                earlier = self._engine.episode_with_key(key)
                self.reused += earlier is not None and earlier.reward is not None
            return await self._engine.run_episode(task, policy, training_seed, key=key)


async def episode_key(engine: Engine, identity: object, task: Task, agent_seed: int, training_seed: int) -> str:
    """Return the key under which the home stores an episode. Existing homes depend on these exact inputs."""
    settings = engine.settings
    baseline_keys = [baseline.key for baseline in await engine.baselines(task)]
    episode_settings = settings.model_dump(mode="json", include={"episode", "reward", "inner"})
    caps = settings.budget.model_dump(include={"episode_usd", "episode_tokens"})
    return digest(identity, task.model_dump(), agent_seed, training_seed, baseline_keys, episode_settings, caps)


def episode_seed(engine: Engine, task: Task, index: int) -> int:
    """Return the seed of a task's episode. It is the same for every agent, so that episodes can be paired."""
    return derive_seed("evaluation", engine.settings.seed, task.name, index)


@contextlib.asynccontextmanager
async def load_agent(engine: Engine, agent: str | Checkpoint) -> AsyncIterator[LoadedAgent]:
    """Yield a checkpoint's agent, or the registered agent of this name."""
    if isinstance(agent, Checkpoint):
        async with engine.serve(agent) as make_policy:
            yield LoadedAgent(agent.name, engine, lambda _, seed: make_policy(seed), None)
    else:
        plugin = _build_registered_agent(engine, agent)
        loaded = LoadedAgent(
            agent,
            engine,
            lambda task, seed: plugin.policy(engine.family(task), task, seed),
            plugin.identity(),
            plugin.max_concurrent_episodes,
        )
        yield loaded
        if loaded.reused:  # Unlike a checkpoint, the model behind a name can be replaced.
            cause = "if the model behind that name has changed since, pass another --seed to get new episodes"
            get_logger("evidence").warning(f"{loaded.reused} episodes of {agent} were stored earlier", cause=cause)


def is_registered_agent(name: str, registry: Registry) -> bool:
    """Return whether a name, such as `search` or `openai:MODEL`, refers to an agent plugin."""
    return registry.has("agent", name.partition(":")[0])


def raise_if_over_budget(episodes: Iterable[Episode]) -> None:
    """Raise OverBudget if a cap stopped any of the episodes.

    The episodes that finish before a cap is reached are the cheap and quick ones, so their mean would be biased.
    """
    for episode in episodes:
        if episode.status == "over_budget":
            raise OverBudget(f"{episode.error}. Raise the cap and run the command again. Nothing is paid for twice")


def _build_registered_agent(engine: Engine, name: str) -> Agent:
    """Create the plugin that `NAME` or `NAME:MODEL` refers to. The `[agent]` table applies if it selects `NAME`."""
    plugin_name, _, model = name.partition(":")
    plugin: type[Agent] = engine.registry.get("agent", plugin_name)
    selected = engine.settings.agent
    table = selected.model_dump() if selected.type == plugin_name else {"type": plugin_name}
    if model:
        if "model" not in plugin.Config.model_fields:
            raise ConfigError(f"{name}: the agent {plugin_name} has no model to choose. Name it as just {plugin_name}")
        table["model"] = model
    settings = engine.settings.model_copy(update={"agent": AgentSelection.model_validate(table)})
    try:
        return plugin(settings.config_for(plugin, "agent"))
    except ConfigError as error:
        raise ConfigError(f"cannot use the agent {name}: {error}") from None
