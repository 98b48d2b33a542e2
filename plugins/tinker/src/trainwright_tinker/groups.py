"""A group of episodes under way, and the cookbook's view of it."""

import asyncio
import functools
import shutil
from collections.abc import Callable, Sequence

from tinker_cookbook.completers import TokenCompleter
from tinker_cookbook.rl.types import Env, EnvGroupBuilder, Metrics, RLDataset, Trajectory

from trainwright import Engine, Episode, Group, Policy
from trainwright_tinker.bridge import Bridge
from trainwright_tinker.journal import Journal

FOLDER = "groups"
"""In the run's folder. It has a folder of journals for each group that no step has recorded yet."""


class LiveGroup:
    def __init__(
        self, engine: Engine, number: int, size: int, version: int, policy: Callable[[TokenCompleter], Policy]
    ) -> None:
        self.number, self._folder = number, engine.run.folder / FOLDER / str(number)
        self._folder.mkdir(parents=True, exist_ok=True)
        task, seed = engine.run.group(number)

        async def play(key: str, completer: TokenCompleter) -> Episode:
            return await engine.run_episode(task, policy(completer), seed, key=key)

        self.bridges = [
            Bridge(
                functools.partial(play, f"{engine.run.id}/{number}/{i}"), Journal(self._folder / f"{i}.jsonl", version)
            )
            for i in range(size)
        ]
        self._tasks: list[asyncio.Task[None]] = []
        self.finished = False

    @property
    def version(self) -> int:
        """Of the oldest weights that played in it. They differ only after a resume."""
        return min(bridge.journal.version for bridge in self.bridges)

    @property
    def episodes(self) -> list[Episode]:
        return [episode for bridge in self.bridges if (episode := bridge.episode)]

    @property
    def usable(self) -> list[Bridge]:
        """An episode without a reward leaves its group: as a zero it would teach that its job was bad."""
        return [
            bridge
            for bridge in self.bridges
            if bridge.episode
            and bridge.episode.reward is not None
            and len(bridge.journal) >= max(1, bridge.episode.turns)
        ]

    async def play(self, completer: TokenCompleter) -> None:
        """Until each episode has ended or is cut."""
        self._tasks = [asyncio.create_task(bridge.run(completer)) for bridge in self.bridges]
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_EXCEPTION)
        if errors := [error for task in done if not task.cancelled() and (error := task.exception())]:
            raise errors[0]
        self.finished = True

    def cut(self) -> None:
        """Cancel the episodes that have not ended, and with them their jobs."""
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    async def close(self) -> None:
        self.cut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def record(self, steps_done: int, *, trained: bool) -> Group:
        ids = tuple(episode.id for episode in self.episodes)
        cut, staleness = len(self.bridges) - len(ids), steps_done - self.version
        return Group(episode_ids=ids, number=self.number, staleness=staleness, cut=cut, trained=trained)

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Seat(EnvGroupBuilder):
    """One place in one batch. If its group proves unfit to train on, the next group takes it."""

    def __init__(self, next_group: Callable[[], LiveGroup]) -> None:
        self._next_group = next_group
        self.groups: list[LiveGroup] = []

    async def make_envs(self) -> Sequence[Env]:
        self.groups.append(self._next_group())
        return self.groups[-1].bridges

    async def compute_group_rewards(
        self, trajectory_group: list[Trajectory], env_group: Sequence[Env]
    ) -> list[tuple[float, Metrics]]:
        episodes = [bridge.episode for bridge in env_group if isinstance(bridge, Bridge)]
        return [(episode.reward, {}) for episode in episodes if episode and episode.reward is not None]

    async def cleanup(self) -> None:
        for group in self.groups:
            await group.close()


class Seats(RLDataset):
    def __init__(self, next_group: Callable[[], LiveGroup], groups: int, steps: int) -> None:
        self._next_group, self._groups, self._steps = next_group, groups, steps

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        return [Seat(self._next_group) for _ in range(self._groups)]

    def __len__(self) -> int:
        return self._steps
