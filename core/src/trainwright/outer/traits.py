"""What an outer trainer declares about itself, which the core needs in order to start or resume a run."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from trainwright.check import Check
from trainwright.outer.range import Range
from trainwright.plugin import Plugin


class OuterTrainerTraits(Plugin):
    """The part of `OuterTrainer` that does not involve the engine. Plugins extend `OuterTrainer`."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The trainer's own defaults for the keys that every `[outer]` table has, such as `steps`."""
    smoke: ClassVar[Mapping[str, Any]] = {}
    """The values of the trainer's config keys in the smallest real run, `train --smoke`."""
    free_on_resume: ClassVar[tuple[str, ...]] = ()
    """The config keys that do not change what is learnt, and may therefore differ when a run is resumed."""
    fixed_on_warm_start: ClassVar[tuple[str, ...] | None] = None
    """The config keys that a warm start must share with the earlier run, or None if warm starts are not supported."""
    needs_frozen_baselines: ClassVar[bool] = False
    """Whether `train` refuses to start until the baselines are frozen. Set this if the trainer costs money."""

    def check(self) -> None:
        """Raise ConfigError for anything that would stop the run, such as a missing key. Nothing has been spent yet."""

    def episodes_per_step(self) -> int | None:
        """Return how many episodes a step plays, for estimates, or None if that is not known."""
        return None

    def episodes_per_group(self) -> int | None:
        """Return how many episodes share a task and a seed, for estimates, or None if that is not known."""
        return None

    def predict_episode_usd(self, prompt_tokens: int, jobs: int) -> Range | None:
        """Return what sampling one episode and training on it may cost, or None if that is not known.

        The episode's first prompt has about `prompt_tokens` tokens, and it may train this many jobs.
        """
        return None

    def predict_storage_usd(self, steps: int) -> Range:
        """Return what keeping the checkpoints of this many steps may cost for a month."""
        return Range.exactly(0)

    async def diagnose(self, *, quick: bool) -> Sequence[Check]:
        """Check the agent's model, and without `quick` also any service. It must cost nothing.

        `train` and its `--dry-run` call this with `quick`, which must not need a key.
        """
        return ()
