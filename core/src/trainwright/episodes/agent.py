"""An agent makes the policy that writes a job."""

from abc import abstractmethod
from typing import Literal

from trainwright.jobs.bundle import Stored
from trainwright.plugin import Plugin
from trainwright.portable.turns import Policy
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task


class Profile(Stored):
    """A policy's optional `profile` attribute: how its episodes are labelled, and how it is spoken to."""

    name: str
    model: str | None = None
    scripted: bool = False
    dialect: Literal["native", "compact"] = "native"
    brief: bool = False
    """A prompt of a few lines, for a model too small for the whole instructions."""
    workspace: Literal["blank", "starter"] = "blank"
    """What it starts from, unless `episode.workspace` says otherwise."""
    max_turns: int | None = None
    ends_when_cut: bool = False
    """A reply that reaches the token limit ends its work. Otherwise it is nudged."""


class Agent(Plugin):
    @abstractmethod
    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        """A policy for one episode. Raise ConfigError here for what would make every call fail."""


def profile_of(policy: Policy) -> Profile:
    return getattr(policy, "profile", None) or Profile(name=type(policy).__name__)
