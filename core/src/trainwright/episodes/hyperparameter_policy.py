"""A scripted policy that submits given hyperparameters."""

from collections.abc import Sequence

from trainwright.jobs.hyperparameters import Hyperparameters
from trainwright.records.episode import Profile
from trainwright.rollout.messages import Message, ToolCall, Turn
from trainwright.rollout.tools import Tool


class HyperparameterPolicy:
    """Submits the same hyperparameters whatever the task is. Its episodes are labelled with the agent `name`."""

    def __init__(self, name: str, hyperparameters: Hyperparameters) -> None:
        self.profile = Profile(name=name, scripted=True, brief=True, interface="hyperparameters")
        self._call = ToolCall("submit_job", hyperparameters.model_dump())

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        return Turn(calls=(self._call,))
