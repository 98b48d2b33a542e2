"""Groups of episodes, and the classes that present them to the cookbook as a data set."""

import asyncio
import functools
import shutil
from collections.abc import Callable, Sequence

from tinker_cookbook.completers import TokenCompleter
from tinker_cookbook.rl.types import Env, EnvGroupBuilder, Metrics, RLDataset, Trajectory

from trainwright import Engine, Episode, Group, Policy
from trainwright_tinker.bridge import EpisodeBridge
from trainwright_tinker.journal import Journal

GROUPS_FOLDER = "groups"
"""A folder in the run's folder. It has a subfolder of journals for each group that no step has recorded yet."""


class EpisodeGroup:
    """Episodes that share a task and a seed, from when they start until a step records them.

    `version` is the number of updates that the current weights have received.
    """

    def __init__(
        self, engine: Engine, number: int, size: int, version: int, make_policy: Callable[[TokenCompleter], Policy]
    ) -> None:
        self.number = number
        self.finished = False
        self.bridges: list[EpisodeBridge] = []
        self._rollouts: list[asyncio.Task[None]] = []
        self._folder = engine.run.folder / GROUPS_FOLDER / str(number)
        self._folder.mkdir(parents=True, exist_ok=True)
        task, seed = engine.run.group(number)

        async def run_episode(key: str, completer: TokenCompleter) -> Episode:
            return await engine.run_episode(task, make_policy(completer), seed, key=key)

        for index in range(size):
            key = f"{engine.run.id}/{number}/{index}"
            journal = Journal(self._folder / f"{index}.jsonl", version)
            self.bridges.append(EpisodeBridge(functools.partial(run_episode, key), journal))

    @property
    def version(self) -> int:
        """The version of the oldest weights that sampled any episode. Versions differ only after a resume."""
        return min(bridge.journal.version for bridge in self.bridges)

    @property
    def episodes(self) -> list[Episode]:
        """The records of the episodes that have ended."""
        return [episode for bridge in self.bridges if (episode := bridge.episode)]

    @property
    def trainable(self) -> list[EpisodeBridge]:
        """The bridges of the episodes that have both a reward and the tokens of every turn."""
        return [bridge for bridge in self.bridges if _is_trainable(bridge)]

    @property
    def budget_error(self) -> str | None:
        """The error of an episode that a budget stopped, if there is such an episode."""
        return next((episode.error for episode in self.episodes if episode.status == "over_budget"), None)

    async def run(self, completer: TokenCompleter) -> None:
        """Run until every episode has ended or been cancelled. If an episode raises an exception, raise it here."""
        self._rollouts = [asyncio.create_task(bridge.run(completer)) for bridge in self.bridges]
        done, _ = await asyncio.wait(self._rollouts, return_when=asyncio.FIRST_EXCEPTION)
        errors = [rollout.exception() for rollout in done if not rollout.cancelled()]
        for error in errors:
            if error:
                raise error
        self.finished = True

    def cancel_unfinished(self) -> None:
        """Cancel the episodes that have not ended, and their jobs."""
        for rollout in self._rollouts:
            if not rollout.cancelling():
                rollout.cancel()

    async def close(self) -> None:
        self.cancel_unfinished()
        await asyncio.gather(*self._rollouts, return_exceptions=True)

    def to_record(self, steps_done: int, *, trained: bool) -> Group:
        episode_ids = tuple(episode.id for episode in self.episodes)
        return Group(
            episode_ids=episode_ids,
            number=self.number,
            staleness=steps_done - self.version,
            cut=len(self.bridges) - len(episode_ids),
            trained=trained,
        )

    def delete_journals(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _is_trainable(bridge: EpisodeBridge) -> bool:
    episode = bridge.episode
    # An episode without a reward is left out. Counting it as zero would teach the agent that its job was bad.
    if episode is None or episode.reward is None:
        return False
    return len(bridge.journal) >= max(1, episode.turns)


class EpisodeSlot(EnvGroupBuilder):
    """The place of one group of episodes in one batch. If that group cannot be trained on, a new group replaces it."""

    def __init__(self, next_group: Callable[[], EpisodeGroup]) -> None:
        self._next_group = next_group
        self.groups: list[EpisodeGroup] = []
        """Every group that has held this slot. The last one holds it now."""

    async def make_envs(self) -> Sequence[Env]:
        self.groups.append(self._next_group())
        return self.groups[-1].bridges

    async def compute_group_rewards(
        self, trajectory_group: list[Trajectory], env_group: Sequence[Env]
    ) -> list[tuple[float, Metrics]]:
        episodes = [bridge.episode for bridge in env_group if isinstance(bridge, EpisodeBridge)]
        return [(episode.reward, {}) for episode in episodes if episode and episode.reward is not None]

    async def cleanup(self) -> None:
        for group in self.groups:
            await group.close()


class SlotDataset(RLDataset):
    """The cookbook's data set: one batch of empty slots for each step."""

    def __init__(self, next_group: Callable[[], EpisodeGroup], groups_per_batch: int, steps: int) -> None:
        self._next_group = next_group
        self._groups_per_batch = groups_per_batch
        self._steps = steps

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        return [EpisodeSlot(self._next_group) for _ in range(self._groups_per_batch)]

    def __len__(self) -> int:
        return self._steps
