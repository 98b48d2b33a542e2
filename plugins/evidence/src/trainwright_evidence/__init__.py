"""Tests whether a result is real.

Each function returns the JSON object that the command of the same name prints with `--json`. The functions score on
the engine's `eval.split`, whereas the commands default to the `test` split.
"""

from trainwright import Register, hookimpl
from trainwright_evidence.commands import COMMANDS
from trainwright_evidence.comparison import compare
from trainwright_evidence.control_jobs import controls
from trainwright_evidence.evaluation import evaluate
from trainwright_evidence.grid_headroom import headroom
from trainwright_evidence.rescoring import rescore
from trainwright_evidence.reward_noise import noise

__all__ = ["compare", "controls", "evaluate", "headroom", "noise", "rescore"]


@hookimpl
def register_commands(register: Register) -> None:
    for command in COMMANDS:
        register(command)
