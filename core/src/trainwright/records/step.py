"""The record of one step of the outer loop."""

from trainwright.stored import Stored


class Group(Stored):
    """Episodes whose rewards are compared with each other."""

    episode_ids: tuple[str, ...]
    number: int | None = None
    """The number that was given to `Run.group`."""
    staleness: int = 0
    """How many updates lay between the weights that played the group and the weights that it trained."""
    cut: int = 0
    """How many further episodes of the group were cancelled for being late."""
    trained: bool = True
    """Whether the group was used in the update."""


class Step(Stored):
    """One update of the agent."""

    step: int
    mean_reward: float | None
    """The mean over the episodes that have a reward."""
    episodes: int
    episode_ids: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    simulated: bool = False
    held_out_reward: float | None = None
    held_out_ids: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    checkpoint: str | None = None
    """The checkpoint's path, relative to the run's folder."""
