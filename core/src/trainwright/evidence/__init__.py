"""Whether a result is real. Each function returns what its command prints with `--json`.

They score on the engine's `eval.split`, which the commands set to `test`.
"""

from trainwright.evidence.agents import compare, evaluate
from trainwright.evidence.control_jobs import controls
from trainwright.evidence.rescoring import rescore
from trainwright.evidence.variance import noise

__all__ = ["compare", "controls", "evaluate", "noise", "rescore"]
