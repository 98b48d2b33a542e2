"""The inner trainer `prime-rl` and the evaluator `vllm`.

Both launch programs from a pinned installation of prime-rl, which has its own Python environment.
"""

from collections.abc import Callable
from typing import Any

from trainwright import hookimpl
from trainwright_prime_rl.config import Startup
from trainwright_prime_rl.evaluator import VllmEvaluator
from trainwright_prime_rl.trainer import PrimeRlTrainer

__all__ = ["PrimeRlTrainer", "Startup", "VllmEvaluator"]


@hookimpl
def register_inner_trainers(register: Callable[[Any], None]) -> None:
    register(PrimeRlTrainer)


@hookimpl
def register_evaluators(register: Callable[[Any], None]) -> None:
    register(VllmEvaluator)
