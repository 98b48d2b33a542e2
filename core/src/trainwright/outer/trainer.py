"""What an outer trainer implements."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trainwright.episodes.agent import Profile
from trainwright.errors import TrainwrightError
from trainwright.outer.checkpoints import Checkpoint
from trainwright.plugin import Plugin
from trainwright.portable.turns import Policy

if TYPE_CHECKING:
    from trainwright.engine import Engine


class OuterTrainer(Plugin):
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its own defaults for the keys that every [outer] table has, such as `steps`."""
    smoke: ClassVar[Mapping[str, Any]] = {}
    """The values of its own keys in the smallest real run."""
    free_on_resume: ClassVar[tuple[str, ...]] = ()
    """Those of its keys that do not change what is learnt."""
    fixed_on_warm_start: ClassVar[tuple[str, ...] | None] = None
    """The keys that must be as in the run that `run.start` is from. None if it cannot start from a checkpoint."""
    needs_frozen_baselines: ClassVar[bool] = False
    """For a trainer that costs money: `train` refuses where it would otherwise freeze them."""

    @abstractmethod
    async def train(self, engine: "Engine") -> None:
        """Take `engine.run` from its last step to `engine.run.total_steps`, through `engine.run_episode`."""

    def check(self) -> None:
        """Raise ConfigError for what would stop the run, such as a missing key. Nothing has been spent yet."""

    def episodes_per_step(self) -> int | None:
        """For estimates."""
        return None

    def serve(self, engine: "Engine", checkpoint: Checkpoint) -> AbstractAsyncContextManager[Callable[[int], Policy]]:
        """Load a checkpoint. What it yields makes one episode's policy from a seed."""
        raise TrainwrightError(f"the outer trainer {self.name} cannot play a checkpoint")

    async def export(self, engine: "Engine", checkpoint: Checkpoint, folder: Path) -> Profile:
        """Fill an empty folder with a checkpoint as a PEFT adapter, and say how that agent is spoken to."""
        raise TrainwrightError(f"the outer trainer {self.name} cannot export a checkpoint")
