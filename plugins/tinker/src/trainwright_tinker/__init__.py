"""The outer trainer `tinker`, which trains the agent on Tinker with tinker-cookbook's RL loop.

The Tinker SDK and the cookbook are slow to import, so they are imported only when the trainer runs.
"""

from collections.abc import Callable

from trainwright import OuterTrainer, Register, hookimpl
from trainwright_tinker.account import check_key, prices_of
from trainwright_tinker.commands import tinker_checkpoints
from trainwright_tinker.config import Prices, TinkerConfig
from trainwright_tinker.trainer import TinkerTrainer

__all__ = ["Prices", "TinkerConfig", "TinkerTrainer", "check_key", "prices_of", "register_outer_trainers"]


@hookimpl
def register_outer_trainers(register: Callable[[type[OuterTrainer]], None]) -> None:
    register(TinkerTrainer)


@hookimpl
def register_commands(register: Register) -> None:
    register(tinker_checkpoints)
