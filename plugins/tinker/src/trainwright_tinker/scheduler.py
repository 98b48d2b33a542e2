"""Decides which groups each step trains on.

In the cookbook, `max_steps_off_policy` limits only how many groups are in flight, and a step trains on whichever groups
have finished. The scheduler therefore holds finished groups back, and releases one whole batch at a time. That way it
knows what each step trains on before the update is made.
"""

import asyncio
import itertools
import shutil
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from tinker_cookbook.completers import TokenCompleter
from tinker_cookbook.rl.rollout_strategy import RolloutResult, RolloutStrategy
from tinker_cookbook.rl.types import EnvGroupBuilder

from trainwright import Engine, Group, OverBudget, Policy, Run, TrainwrightError
from trainwright_tinker.calls import TimeLimitedCompleter
from trainwright_tinker.config import Prices, TinkerConfig
from trainwright_tinker.groups import GROUPS_FOLDER, EpisodeGroup, EpisodeSlot

_MIN_FAILED_GROUPS_TO_STOP = 3


class BatchScheduler(RolloutStrategy):
    """Runs groups for the cookbook, and releases them in batches that respect the staleness limit and the budget.

    `load_completer(n)` returns a completer for the weights after n steps.
    """

    def __init__(
        self,
        engine: Engine,
        config: TinkerConfig,
        prices: Prices,
        make_policy: Callable[[TokenCompleter], Policy],
        load_completer: Callable[[int], Awaitable[TokenCompleter]],
    ) -> None:
        self.steps_done = len(engine.run.steps)
        self.stop_error: TrainwrightError | None = None
        """Once this is set, no new group starts. `run` raises it when the groups in flight have finished."""
        self._engine = engine
        self._run = engine.run
        self._config = config
        self._prices = prices
        self._make_policy = make_policy
        self._load_completer = load_completer
        self._group_numbers = _group_numbers(engine.run)
        self._pending: dict[EpisodeGroup, asyncio.Future[bool]] = {}
        """The groups that are running or waiting for a batch. Each future says whether its group is trained on."""
        self._batch: list[EpisodeGroup] = []
        """The groups that were released for the current step."""
        self._dropped: dict[EpisodeGroup, Group] = {}
        """The groups that were dropped since the last step, with their records."""
        self._failed_groups = 0
        self._changed = asyncio.Event()

    @property
    def is_updating(self) -> bool:
        """Whether a batch has been released, and its step has not been recorded yet."""
        return bool(self._batch)

    async def execute(self, env_group_builder: EnvGroupBuilder, policy: TokenCompleter) -> RolloutResult:
        """Run groups in one slot until one of them is chosen for a batch. The cookbook calls this for each slot."""
        assert isinstance(env_group_builder, EpisodeSlot)
        slot = env_group_builder
        completer: TokenCompleter = TimeLimitedCompleter(policy, self._config.timeout_seconds)
        version = self.steps_done
        while True:
            if self.stop_error:
                await asyncio.Future()  # Start no new group, and wait to be cancelled.
            while version != self.steps_done:  # Another step may finish while the weights load.
                version = self.steps_done
                completer = await self._load_completer(version)
            await slot.make_envs()
            group = slot.groups[-1]
            is_chosen = asyncio.get_running_loop().create_future()
            self._pending[group] = is_chosen
            await group.run(completer)
            self._changed.set()
            if await is_chosen:
                return RolloutResult([bridge.journal.trajectory() for bridge in group.trainable], group.trainable, [])

    def next_group(self) -> EpisodeGroup:
        number = next(self._group_numbers)
        return EpisodeGroup(self._engine, number, self._config.group_size, self.steps_done, self._make_policy)

    def stop(self, error: TrainwrightError) -> None:
        """End the run with this error once the groups in flight have finished. The first error is the one kept."""
        if self.stop_error is None:
            self.stop_error = error
        self._changed.set()

    async def run(self) -> NoReturn:
        """Form batches alongside the cookbook's loop, until this is cancelled or raises `stop_error`."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            self._drop_untrainable_groups()
            if not self._batch:
                self._form_batch()
            if self.stop_error and not self._batch and all(group.finished for group in self._pending):
                raise self.stop_error

    def record_step(self, metrics: Mapping[str, float], checkpoint: Path) -> float | None:
        """Record the step that trained on the current batch, and return its mean reward."""
        records = [group.to_record(self.steps_done, trained=True) for group in self._batch]
        records += self._dropped.values()
        episodes = [episode for group in self._batch for episode in group.episodes]
        step = self._run.record_step(episodes, groups=records, metrics=metrics, checkpoint=checkpoint)
        for group in (*self._batch, *self._dropped):
            group.delete_journals()
        self.steps_done = step.step
        self._batch = []
        self._dropped = {}
        self._changed.set()
        return step.mean_reward

    def _drop_untrainable_groups(self) -> None:
        """Drop each finished group that is too stale or has fewer than two rewards to compare."""
        finished = [group for group in self._pending if group.finished]
        for group in finished:
            if group.budget_error:
                self.stop(OverBudget(group.budget_error))  # The group is kept, so that a resumed run can finish it.
                continue
            too_few_rewards = len(group.trainable) < 2
            if too_few_rewards or self._is_too_stale(group, steps_ahead=0):
                self._dropped[group] = group.to_record(self.steps_done, trained=False)
                self._pending.pop(group).set_result(False)
            was_cut = len(group.episodes) < len(group.bridges)
            if too_few_rewards and not was_cut:
                self._count_failure(group)

    def _count_failure(self, group: EpisodeGroup) -> None:
        self._failed_groups += 1
        if self._failed_groups < max(_MIN_FAILED_GROUPS_TO_STOP, self._config.groups):
            return
        errors = [episode.error for episode in group.episodes if episode.error]
        cause = errors[0] if errors else "the first prompt fills outer.context_tokens"
        self.stop(
            TrainwrightError(
                f"{self._failed_groups} groups since the last step had fewer than two episodes with a reward: {cause}. "
                f"Resume with: trainwright train --resume {self._run.id}"
            )
        )

    def _form_batch(self) -> None:
        """Release the oldest finished groups, if they fill a batch and neither staleness nor the budget forbids it."""
        oldest_first = sorted(self._pending, key=lambda group: (group.version, -len(group.episodes), group.number))
        ready = [group for group in oldest_first if group.finished and not group.budget_error]
        if len(ready) < self._config.groups:
            return
        batch = ready[: self._config.groups]
        straggler = self._find_straggler([group for group in oldest_first if group not in batch])
        if straggler:
            if self._config.past_limit == "cut":
                straggler.cancel_unfinished()
            return
        # A sequence's last token is only a target, so it is not billed as an input.
        tokens = sum(bridge.journal.token_count - 1 for group in batch for bridge in group.trainable)
        usd = self._prices.update_cost(tokens)
        try:
            self._run.check_budget(usd)
        except OverBudget as error:
            self.stop(error)
            return
        # The charge comes first, because Tinker also bills an update that a crash interrupts.
        self._run.charge(usd, tokens=tokens)
        self._batch = batch
        self._failed_groups = 0
        for group in batch:
            self._pending.pop(group).set_result(True)

    def _find_straggler(self, remaining: Sequence[EpisodeGroup]) -> EpisodeGroup | None:
        """Return an unfinished group that must be trained in this step to keep every group within the limit.

        `remaining` lists the groups that this step would leave for later steps, oldest first. Each later step takes
        the oldest of them, so a group's position says how many steps it would wait.
        """
        stale_versions = []
        for position, group in enumerate(remaining):
            if self._is_too_stale(group, steps_ahead=1 + position // self._config.groups):
                stale_versions.append(group.version)
        if not stale_versions:
            return None
        cutoff = max(stale_versions)
        return next((group for group in remaining if not group.finished and group.version <= cutoff), None)

    def _is_too_stale(self, group: EpisodeGroup, *, steps_ahead: int) -> bool:
        if self._config.past_limit == "train":
            return False
        staleness = self.steps_done + steps_ahead - group.version
        return staleness > self._config.max_steps_off_policy


def _group_numbers(run: Run) -> Iterator[int]:
    """Return the numbers of the groups that an earlier process left unrecorded, followed by unused numbers.

    This also deletes any journals that are left over from recorded groups.
    """
    recorded = {group.number for step in run.steps for group in step.groups if group.number is not None}
    folders = {int(path.name): path for path in (run.folder / GROUPS_FOLDER).glob("*") if path.name.isdecimal()}
    for number in recorded & folders.keys():
        shutil.rmtree(folders[number])
    unrecorded = sorted(folders.keys() - recorded)
    first_unused = max([*recorded, *folders], default=-1) + 1
    return itertools.chain(unrecorded, itertools.count(first_unused))
