"""The base class of agents, which write training jobs."""

from abc import abstractmethod

from trainwright.plugin import Plugin
from trainwright.records.episode import Profile
from trainwright.rollout.messages import Policy
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task


class Agent(Plugin):
    """Makes the policies that play episodes."""

    plugin_kind = "agent"

    @abstractmethod
    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        """Return a policy for one episode. Raise ConfigError for anything that would make every call fail."""


def profile_of(policy: Policy) -> Profile:
    """Return a policy's `profile`, or a default profile that is named after the policy's class."""
    return getattr(policy, "profile", None) or Profile(name=type(policy).__name__)
