"""The base class of outer trainers. They drive the engine, so this module lies above it."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from trainwright.engine import Engine
from trainwright.errors import TrainwrightError
from trainwright.outer.checkpoints import Checkpoint
from trainwright.outer.traits import OuterTrainerTraits
from trainwright.records.episode import Profile
from trainwright.rollout.messages import Policy


class OuterTrainer(OuterTrainerTraits):
    """Trains the agent on the rewards of its episodes."""

    plugin_kind = "outer_trainer"

    @abstractmethod
    async def train(self, engine: Engine) -> None:
        """Take `engine.run` from its last step to its `total_steps`, playing episodes with `engine.run_episode`."""

    def serve(self, engine: Engine, checkpoint: Checkpoint) -> AbstractAsyncContextManager[Callable[[int], Policy]]:
        """Load a checkpoint, and yield a function that makes one episode's policy from a seed."""
        raise TrainwrightError(f"the outer trainer {self.name} cannot play a checkpoint")

    async def export(self, engine: Engine, checkpoint: Checkpoint, folder: Path) -> Profile:
        """Write a checkpoint into an empty folder as a PEFT adapter, and return the profile of that agent."""
        raise TrainwrightError(f"the outer trainer {self.name} cannot export a checkpoint")
