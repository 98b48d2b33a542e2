"""A control that shows an agent the facts of another task."""

import random
from collections.abc import Sequence

from trainwright import ConfigError, Engine, Message, Policy, Task, Tool, Turn, profile_of


class _MisinformedPolicy:
    def __init__(self, policy: Policy, facts: str) -> None:
        self.profile = profile_of(policy)
        self._policy = policy
        self._facts = facts

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        system, _, *later = messages
        return await self._policy.act([system, {"role": "user", "content": self._facts}, *later], tools)


async def with_shuffled_facts(engine: Engine, policy: Policy, task: Task, tasks: Sequence[Task], seed: int) -> Policy:
    """Return a policy that is shown the facts of a random one of `tasks`, which may by chance be its own.

    Only tasks that allow the same methods are drawn. Otherwise the agent would lose reward just for invalid jobs.
    Raises ConfigError for an agent that edits files, since it is not given a list of facts.
    """
    if profile_of(policy).interface != "hyperparameters":
        raise ConfigError('facts can be shuffled only for an agent with interface = "hyperparameters"')
    other = random.Random(seed).choice([other for other in tasks if set(other.methods) == set(task.methods)])
    return _MisinformedPolicy(policy, await engine.facts(other))
