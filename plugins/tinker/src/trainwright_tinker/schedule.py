"""Decides which groups each step trains on.

The cookbook's `max_steps_off_policy` bounds only how many groups are in flight, and it trains on whatever has finished.
So finished groups are held here, and let through one whole batch at a time. What it trains on is then known beforehand.
"""

import asyncio
import itertools
import shutil
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from tinker_cookbook.completers import TokenCompleter
from tinker_cookbook.rl.rollout_strategy import RolloutResult, RolloutStrategy
from tinker_cookbook.rl.types import EnvGroupBuilder

from trainwright import Engine, Group, OverBudget, Policy, Run, TrainwrightError
from trainwright_tinker.config import Prices, TinkerConfig
from trainwright_tinker.groups import FOLDER, LiveGroup, Seat

_FAILURES_IN_A_ROW = 3


class Schedule(RolloutStrategy):
    """`newest` gives a completer for the weights after that many steps."""

    def __init__(
        self,
        engine: Engine,
        config: TinkerConfig,
        prices: Prices,
        policy: Callable[[TokenCompleter], Policy],
        newest: Callable[[int], Awaitable[TokenCompleter]],
    ) -> None:
        self._engine, self._run, self._config, self._prices = engine, engine.run, config, prices
        self._policy, self._newest = policy, newest
        self.steps_done, self._numbers = len(engine.run.steps), _numbers(engine.run)
        self._open: dict[LiveGroup, asyncio.Future[bool]] = {}
        """The groups that are playing or waiting, each with whether it is then trained on."""
        self._batch: list[LiveGroup] = []
        self._dropped: list[tuple[LiveGroup, Group]] = []
        self._failures, self._changed = 0, asyncio.Event()
        self.ending: TrainwrightError | None = None
        """Once it is set, no group starts, and it is raised when those under way have finished."""

    async def execute(self, env_group_builder: EnvGroupBuilder, policy: TokenCompleter) -> RolloutResult:
        assert isinstance(env_group_builder, Seat)
        seat, version = env_group_builder, self.steps_done
        while True:
            if self.ending:
                await asyncio.Future()
            while version != self.steps_done:
                policy = await self._newest(version := self.steps_done)
            await seat.make_envs()
            group = seat.groups[-1]
            verdict = self._open[group] = asyncio.get_running_loop().create_future()
            await group.play(policy)
            self._changed.set()
            if await verdict:
                return RolloutResult([bridge.journal.trajectory() for bridge in group.usable], group.usable, [])

    def next_group(self) -> LiveGroup:
        return LiveGroup(self._engine, next(self._numbers), self._config.group_size, self.steps_done, self._policy)

    def end(self, error: TrainwrightError) -> None:
        self.ending = self.ending or error
        self._changed.set()

    async def direct(self) -> NoReturn:
        """Runs beside the cookbook's loop."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            self._drop_the_unfit()
            if not self._batch:
                self._form_batch()
            if self.ending and not self._batch and all(group.finished for group in self._open):
                raise self.ending

    def record_step(self, metrics: Mapping[str, float], checkpoint: Path) -> float | None:
        groups = [group.record(self.steps_done, trained=True) for group in self._batch]
        episodes = [episode for group in self._batch for episode in group.episodes]
        dropped = [record for _, record in self._dropped]
        step = self._run.record_step(episodes, groups=[*groups, *dropped], metrics=metrics, checkpoint=checkpoint)
        for group in (*self._batch, *(group for group, _ in self._dropped)):
            group.forget()
        self.steps_done, self._batch, self._dropped = step.step, [], []
        self._changed.set()
        return step.mean_reward

    def _drop_the_unfit(self) -> None:
        for group in [group for group in self._open if group.finished]:
            if cap := _cap_of(group):  # It stays as it is, for the resumed run to finish.
                self.end(OverBudget(cap))
            elif len(group.usable) < 2 or self._is_late(group, 0):
                self._dropped.append((group, group.record(self.steps_done, trained=False)))
                self._open.pop(group).set_result(False)
                if len(group.usable) < 2 and len(group.episodes) == len(group.bridges):
                    self._count_failure(group)

    def _count_failure(self, group: LiveGroup) -> None:
        self._failures += 1
        if self._failures >= max(_FAILURES_IN_A_ROW, self._config.groups):
            cause = next((e.error for e in group.episodes if e.error), "the first prompt fills outer.context_tokens")
            message = f"{self._failures} groups since the last step had no two episodes to compare: {cause}"
            self.end(TrainwrightError(f"{message}. Go on with: train --resume {self._run.id}"))

    def _form_batch(self) -> None:
        size = self._config.groups
        by_age = sorted(self._open, key=lambda group: (group.version, -len(group.episodes), group.number))
        batch = [group for group in by_age if group.finished and not _cap_of(group)][:size]
        if len(batch) < size:
            return
        # Each later step takes the oldest of the rest, which must leave none of them past the limit.
        rest = [group for group in by_age if group not in batch]
        stranded = [group.version for place, group in enumerate(rest) if self._is_late(group, 1 + place // size)]
        if overdue := [group for group in rest if stranded and not group.finished and group.version <= max(stranded)]:
            if self._config.past_limit == "cut":
                overdue[0].cut()
            return
        tokens = sum(bridge.journal.tokens - 1 for group in batch for bridge in group.usable)
        try:
            self._run.check_budget(self._prices.of_update(tokens))
        except OverBudget as error:
            self.end(error)
            return
        # Before the update, since one that a crash interrupts is billed too.
        self._run.charge(self._prices.of_update(tokens), tokens=tokens)
        self._batch, self._failures = batch, 0
        for group in batch:
            self._open.pop(group).set_result(True)

    def _is_late(self, group: LiveGroup, steps_ahead: int) -> bool:
        staleness = self.steps_done + steps_ahead - group.version
        return self._config.past_limit != "train" and staleness > self._config.max_steps_off_policy


def _cap_of(group: LiveGroup) -> str | None:
    return next((episode.error for episode in group.episodes if episode.status == "over_budget"), None)


def _numbers(run: Run) -> Iterator[int]:
    """The groups that an earlier process left unrecorded, and then new ones."""
    recorded = {group.number for step in run.steps for group in step.groups if group.number is not None}
    begun = {int(path.name): path for path in (run.folder / FOLDER).glob("*") if path.name.isdecimal()}
    for number in recorded & begun.keys():
        shutil.rmtree(begun[number])
    return itertools.chain(sorted(begun.keys() - recorded), itertools.count(max([-1, *recorded, *begun]) + 1))
