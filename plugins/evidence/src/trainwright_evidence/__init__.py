"""Whether a result is real. Each function returns what its command prints with `--json`.

They score on the engine's `eval.split`, which the commands set to `test`.
"""

from trainwright import Register, hookimpl
from trainwright_evidence import commands
from trainwright_evidence.agents import compare, evaluate
from trainwright_evidence.control_jobs import controls
from trainwright_evidence.rescoring import rescore
from trainwright_evidence.variance import noise

__all__ = ["compare", "controls", "evaluate", "noise", "rescore"]


@hookimpl
def register_commands(register: Register) -> None:
    register(commands.evaluate)
    register(commands.compare)
    register(commands.controls)
    register(commands.noise)
    register(commands.rescore)
