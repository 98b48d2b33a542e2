"""Applies another reward to a stored run, to show which advantages would change. It runs no job and writes nothing."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trainwright import Archive, Engine, Episode, Group, Reward, TrainwrightError

_TOLERANCE = 1e-9
"""An advantage that is no larger than this is a rounding error, and counts as zero."""


@dataclass(frozen=True)
class RescoredEpisode:
    """An episode's reward and advantage, as stored and under the new reward."""

    id: str
    step: int
    group: int
    """The group's position among the groups that its step trained on."""
    reward: float | None
    new_reward: float | None
    advantage: float
    new_advantage: float
    sign_changed: bool
    """Whether the advantage changed sign. A change to or from zero counts."""


@dataclass(frozen=True)
class RescoredStep:
    """The totals of one step's rescored episodes."""

    step: int
    mean_reward: float | None
    mean_new_reward: float | None
    sign_changes: int


@dataclass(frozen=True)
class RescoredRun:
    """A run under a new reward. The fields are those of `rescore --json`."""

    id: str
    simulated: bool
    weights: dict[str, float]
    new_weights: dict[str, float]
    steps: list[RescoredStep]
    episodes: list[RescoredEpisode]


def rescore(engine: Engine, run: str) -> dict[str, Any]:
    """Apply the engine's reward to the groups that a run trained on, and return the old and new advantages.

    `run` is a unique part of the run's id, or "latest". Raises TrainwrightError if there is no such run.
    """
    return asdict(rescore_run(engine, run))


def rescore_run(engine: Engine, run: str) -> RescoredRun:
    """Do the work of `rescore`, and return the typed result."""
    reward = engine.reward
    steps, episodes = [], []
    with Archive(engine.settings.home) as archive:
        stored_run = archive.run(run)
        # These include the steps before a warm start, which belong to other runs.
        stored_steps = archive.steps(stored_run["id"])
        for stored_step in stored_steps:
            if stored_step["run"] == stored_run["id"]:
                groups = [Group.model_validate(group) for group in stored_step["groups"]]
                rescored = _rescore_step(archive, reward, stored_step["step"], groups)
                steps.append(_step_totals(stored_step["step"], rescored))
                episodes += rescored
    return RescoredRun(
        id=stored_run["id"],
        simulated=any(stored_step["simulated"] for stored_step in stored_steps),
        weights=stored_run["settings"]["reward"]["weights"],
        new_weights=reward.settings.weights,
        steps=steps,
        episodes=episodes,
    )


def _rescore_step(archive: Archive, reward: Reward, step: int, groups: Sequence[Group]) -> list[RescoredEpisode]:
    rescored = []
    trained_groups = [group for group in groups if group.trained]
    for number, group in enumerate(trained_groups):
        old_episodes = _episodes_with_a_reward(archive, group)
        new_episodes = [reward.apply(episode) for episode in old_episodes]
        for old, new in zip(old_episodes, new_episodes, strict=True):
            advantage, new_advantage = _advantage(old, old_episodes), _advantage(new, new_episodes)
            rescored.append(
                RescoredEpisode(
                    id=old.id,
                    step=step,
                    group=number,
                    reward=old.reward,
                    new_reward=new.reward,
                    advantage=advantage,
                    new_advantage=new_advantage,
                    sign_changed=_sign(advantage) != _sign(new_advantage),
                )
            )
    return rescored


def _episodes_with_a_reward(archive: Archive, group: Group) -> list[Episode]:
    episodes = []
    for episode_id in group.episode_ids:
        with contextlib.suppress(TrainwrightError):  # An outer trainer may list an episode that was never stored.
            episodes.append(archive.episode(episode_id))
    return [episode for episode in episodes if episode.reward is not None]


def _step_totals(step: int, episodes: Sequence[RescoredEpisode]) -> RescoredStep:
    return RescoredStep(
        step=step,
        mean_reward=_mean([episode.reward for episode in episodes]),
        mean_new_reward=_mean([episode.new_reward for episode in episodes]),
        sign_changes=sum(episode.sign_changed for episode in episodes),
    )


def _advantage(episode: Episode, group: Sequence[Episode]) -> float:
    advantage = (episode.reward or 0.0) - statistics.fmean(member.reward or 0.0 for member in group)
    return advantage if abs(advantage) > _TOLERANCE else 0.0


def _sign(value: float) -> int:
    if value == 0:
        return 0
    return 1 if value > 0 else -1


def _mean(rewards: Sequence[float | None]) -> float | None:
    known = [reward for reward in rewards if reward is not None]
    return statistics.fmean(known) if known else None
