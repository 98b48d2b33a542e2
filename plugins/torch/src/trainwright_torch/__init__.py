"""GRPO with LoRA in PyTorch: the inner trainer `torch`, the evaluator `torch` and the outer trainer `local`.

Importing this package does not import torch, so commands that only list plugins start quickly. Each plugin class
imports torch when it first needs a model.
"""

from collections.abc import Callable

from trainwright import Evaluator, InnerTrainer, OuterTrainer, hookimpl
from trainwright_torch.config import OuterConfig, Runtime
from trainwright_torch.cpu import shorten_spin_waits
from trainwright_torch.evaluator import TorchEvaluator
from trainwright_torch.inner_trainer import TorchTrainer
from trainwright_torch.outer_trainer import LocalOuterTrainer

__all__ = ["LocalOuterTrainer", "OuterConfig", "Runtime", "TorchEvaluator", "TorchTrainer"]

shorten_spin_waits()


@hookimpl
def register_inner_trainers(register: Callable[[type[InnerTrainer]], None]) -> None:
    register(TorchTrainer)


@hookimpl
def register_evaluators(register: Callable[[type[Evaluator]], None]) -> None:
    register(TorchEvaluator)


@hookimpl
def register_outer_trainers(register: Callable[[type[OuterTrainer]], None]) -> None:
    register(LocalOuterTrainer)
