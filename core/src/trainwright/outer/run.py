"""A run, which an outer trainer fills with steps."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.episodes.record import Episode
from trainwright.errors import OverBudget, TrainwrightError
from trainwright.outer.checkpoints import Checkpoint, checkpoint_at
from trainwright.outer.metrics import mean, step_metrics
from trainwright.portable.digest import derive_seed
from trainwright.settings.schema import Settings
from trainwright.store.home import Home
from trainwright.store.ledger import Payer
from trainwright.store.records import Group, Step
from trainwright.tasks.task import Task

_HOLD_SECONDS = 3600


@dataclass(frozen=True)
class Run:
    """One training of an agent."""

    id: str
    tasks: tuple[Task, ...]
    held_out: tuple[Task, ...]
    total_steps: int
    start: Checkpoint | None
    """For a warm start: the earlier run's checkpoint that is this run's step 0."""
    _home: Home
    _settings: Settings
    _held_out_families: frozenset[str]
    _on_step: Callable[[Step], None]

    @property
    def folder(self) -> Path:
        """For checkpoints, and whatever else the trainer needs in order to resume."""
        return self._home.runs.folder / self.id

    @property
    def steps(self) -> list[Step]:
        """The finished steps. A resumed run starts with some."""
        return self._home.runs.steps(self.id)

    def seed(self, *place: object) -> int:
        """It depends only on the settings and the place in the run, so a step that is repeated finds its jobs."""
        return derive_seed("outer", self._settings.seed, *([self.start.name] if self.start else []), *place)

    def group(self, number: int) -> tuple[Task, int]:
        """The task of the run's nth group, and the seed that its episodes share."""
        fixed = self._settings.outer.training_seed
        return self.tasks[number % len(self.tasks)], self.seed("group", number) if fixed is None else fixed

    def held_out_at(self, step: int) -> list[tuple[Task, int]]:
        """The groups to score after a step, if it is due. They are the same each time."""
        outer = self._settings.outer
        seed = self.seed("held out") if outer.training_seed is None else outer.training_seed
        return [(task, seed) for task in self.held_out if step % outer.held_out_every == 0 or step == self.total_steps]

    def checkpoint(self, step: int) -> Checkpoint:
        return checkpoint_at(self._home.runs, self.id, step)

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """An empty folder to fill. It becomes the step's checkpoint whole or not at all."""
        folder = self.checkpoint(step).path
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)  # Left by a process that died before it recorded the step.
        draft.rename(folder)

    def check_budget(self, usd: float) -> None:
        """Before an update that costs about this much: hold the money, or end the run at its cap."""
        if cap := self._home.ledger.reserve(self.id, usd, self._payer(), seconds=_HOLD_SECONDS):
            raise OverBudget(f"{cap} allows no further update")

    def charge(self, usd: float | None, *, tokens: int = 0, seconds: float = 0.0) -> None:
        """Record the cost of an update. `usd` is None if unknown."""
        self._home.ledger.add("outer", usd, self._payer(), input_tokens=tokens, seconds=seconds)
        self._home.ledger.release(self.id)

    def _payer(self) -> Payer:
        return Payer(run=self.id, step=self._home.runs.count_steps(self.id) + 1, budget=self._settings.budget)

    def record_step(
        self,
        episodes: Sequence[Episode],
        *,
        groups: Sequence[Group] = (),
        held_out: Sequence[Episode] = (),
        metrics: Mapping[str, float] | None = None,
        checkpoint: Path | None = None,
    ) -> Step:
        """Finish the next step. Call it once its checkpoint, a path in `folder`, is safely written.

        Without `groups`, episodes with one task and one seed make a group.
        If a cap cut an episode off, this then ends the run. A step that the cap left without any reward is not kept.
        """
        reward = mean(episode.reward for episode in episodes)
        capped = next((e.error for e in (*episodes, *held_out) if e.status == "over_budget"), None)
        if capped and reward is None:
            raise OverBudget(capped)
        for episode in episodes:
            if episode.task.family in self._held_out_families or episode.task.name in [t.name for t in self.held_out]:
                raise TrainwrightError(f"{episode.task.name} is held out, but the outer trainer trained on it")
        groups = groups or _groups_of(episodes)
        step = Step(
            step=self._home.runs.count_steps(self.id) + 1,
            mean_reward=reward,
            episodes=len(episodes),
            episode_ids=tuple(episode.id for episode in episodes),
            groups=tuple(groups),
            simulated=any(episode.simulated for episode in episodes),
            metrics={**(metrics or {}), **step_metrics(episodes, groups)},
            checkpoint=str(checkpoint.relative_to(self.folder)) if checkpoint else None,
            **_held_out(held_out),
        )
        self._home.runs.add_step(self.id, step)
        self._on_step(step)
        if capped and step.step < self.total_steps:
            raise OverBudget(capped)
        return step

    def record_held_out(self, step: int, episodes: Sequence[Episode]) -> None:
        """Add a held-out score that came after its step was recorded."""
        changed = self.steps[step - 1].model_copy(update=_held_out(episodes))
        self._home.runs.replace_step(self.id, changed)
        self._on_step(changed)

    def summary(self) -> dict[str, Any]:
        return self._home.runs.summary(self.id)


def _held_out(episodes: Sequence[Episode]) -> dict[str, Any]:
    return {"held_out_reward": mean(e.reward for e in episodes), "held_out_ids": tuple(e.id for e in episodes)}


def _groups_of(episodes: Sequence[Episode]) -> list[Group]:
    members: dict[tuple[str, int], list[str]] = {}
    for episode in episodes:
        members.setdefault((episode.task.name, episode.seed), []).append(episode.id)
    return [Group(episode_ids=tuple(ids)) for ids in members.values()]
