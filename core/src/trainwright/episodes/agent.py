"""The base class of agents, which write training jobs."""

from abc import abstractmethod
from collections.abc import Sequence

from trainwright.check import Check
from trainwright.plugin import Plugin
from trainwright.records.episode import Profile
from trainwright.rollout.messages import Policy
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task


class Agent(Plugin):
    """Makes the policies that play episodes."""

    plugin_kind = "agent"
    max_concurrent_episodes: int | None = None
    """The most episodes that `evaluate` and `compare` may play at once, if the agent has such a limit."""

    @abstractmethod
    def policy(self, family: Family, task: Task, seed: int) -> Policy:
        """Return a policy for one episode. Raise ConfigError for anything that would make every call fail."""

    async def diagnose(self) -> Sequence[Check]:
        """Check any service that the agent calls, for `doctor --config`. It must cost nothing."""
        return ()


def profile_of(policy: Policy) -> Profile:
    """Return a policy's `profile`, or a default profile that is named after the policy's class."""
    return getattr(policy, "profile", None) or Profile(name=type(policy).__name__)
