"""A run: one training of an agent, which an outer trainer fills with steps."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.config.schema import Settings
from trainwright.errors import OverBudget, TrainwrightError
from trainwright.outer.checkpoints import Checkpoint, checkpoint_at
from trainwright.outer.metrics import mean, step_metrics
from trainwright.records.episode import Episode
from trainwright.records.step import Group, Step
from trainwright.registry import Registry
from trainwright.rollout.digest import derive_seed
from trainwright.store.home import Home
from trainwright.store.ledger import Payer
from trainwright.tasks.task import Task

_HOLD_SECONDS = 3600
"""How long money is held for one update. The limit frees the money of a process that was killed."""


@dataclass(frozen=True)
class Run:
    """One training of an agent. An outer trainer finds it at `engine.run`."""

    id: str
    tasks: tuple[Task, ...]
    held_out: tuple[Task, ...]
    total_steps: int
    start: Checkpoint | None
    """After a warm start, the checkpoint of the earlier run that serves as this run's step 0."""
    _home: Home
    _settings: Settings
    _registry: Registry

    @property
    def settings(self) -> Settings:
        """The settings that the run is being trained with."""
        return self._settings

    @property
    def folder(self) -> Path:
        """The folder for checkpoints, and for anything else that the trainer needs in order to resume."""
        return self._home.runs.folder / self.id

    @property
    def steps(self) -> list[Step]:
        """The finished steps. A resumed run already has some."""
        return self._home.runs.steps(self.id)

    def seed(self, *place: object) -> int:
        """Return the seed for a place in the run. It is the same after a resume, so a repeated step reuses its jobs."""
        origin = [self.start.name] if self.start else []
        return derive_seed("outer", self._settings.seed, *origin, *place)

    def group(self, number: int) -> tuple[Task, int]:
        """Return the task of the group with this number, and the training seed that its episodes share."""
        fixed = self._settings.outer.training_seed
        return self.tasks[number % len(self.tasks)], self.seed("group", number) if fixed is None else fixed

    def held_out_at(self, step: int) -> list[tuple[Task, int]]:
        """Return the held-out tasks to score after a step, each with a seed that is the same at every step."""
        outer = self._settings.outer
        if step % outer.held_out_every and step != self.total_steps:
            return []
        seed = self.seed("held out") if outer.training_seed is None else outer.training_seed
        return [(task, seed) for task in self.held_out]

    def checkpoint(self, step: int) -> Checkpoint:
        """Return the checkpoint of a step, whether or not it has been written."""
        return checkpoint_at(self._home.runs, self.id, step)

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """Yield an empty folder to fill. It becomes the step's checkpoint only if the block raises nothing."""
        folder = self.checkpoint(step).path
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)  # A process may have died before it recorded this step.
        draft.rename(folder)

    def check_budget(self, usd: float) -> None:
        """Hold the money for an update that costs about this much. Raises OverBudget if a cap does not allow it."""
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
        """Store the next step. Call this after its checkpoint, which is a path inside `folder`, has been written.

        Without `groups`, the episodes that share a task and a seed form a group. If a cap stopped one of the episodes,
        this raises OverBudget after storing the step. A step in which the cap left no reward at all is not stored.
        """
        reward = mean(episode.reward for episode in episodes)
        capped = next((episode.error for episode in (*episodes, *held_out) if episode.status == "over_budget"), None)
        if capped and reward is None:
            raise OverBudget(capped)
        for episode in episodes:
            if self._is_held_out(episode.task):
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
            **_held_out_fields(held_out),
        )
        self._home.runs.add_step(self.id, step)
        self._registry.notify("on_step_end", run=self, step=step)
        if capped and step.step < self.total_steps:
            raise OverBudget(capped)
        return step

    def record_held_out(self, step: int, episodes: Sequence[Episode]) -> None:
        """Add the held-out episodes of a step that has been stored already."""
        changed = self.steps[step - 1].model_copy(update=_held_out_fields(episodes))
        self._home.runs.replace_step(self.id, changed)
        self._registry.notify("on_step_end", run=self, step=changed)

    def summary(self) -> dict[str, Any]:
        """Return the JSON object that `trainwright train --json` prints."""
        return self._home.runs.summary(self.id)

    def _is_held_out(self, task: Task) -> bool:
        family_is_held_out: bool = self._registry.get("task_family", task.family).held_out
        return family_is_held_out or task.name in [other.name for other in self.held_out]


def _held_out_fields(episodes: Sequence[Episode]) -> dict[str, Any]:
    reward = mean(episode.reward for episode in episodes)
    return {"held_out_reward": reward, "held_out_ids": tuple(episode.id for episode in episodes)}


def _groups_of(episodes: Sequence[Episode]) -> list[Group]:
    members: dict[tuple[str, int], list[str]] = {}
    for episode in episodes:
        members.setdefault((episode.task.name, episode.seed), []).append(episode.id)
    return [Group(episode_ids=tuple(ids)) for ids in members.values()]
