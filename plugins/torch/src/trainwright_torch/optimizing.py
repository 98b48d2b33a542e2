"""The optimizer and the learning-rate schedule that a recipe's options ask for."""

import math
from collections.abc import Mapping
from typing import Any

import torch


def make_optimizer(parameters: list[torch.nn.Parameter], options: Mapping[str, Any]) -> torch.optim.Optimizer:
    def option(name: str) -> float:
        return float(options[f"trainer.optim.{name}"])

    rate, decay = option("lr"), option("weight_decay")
    if options["trainer.optim.type"] == "sgd":
        momentum = option("momentum")
        nesterov = bool(option("nesterov") and momentum)
        return torch.optim.SGD(parameters, lr=rate, weight_decay=decay, momentum=momentum, nesterov=nesterov)
    return torch.optim.AdamW(
        parameters, lr=rate, weight_decay=decay, betas=(option("betas1"), option("betas2")), foreach=True
    )


def learning_rate(step: int, steps: int, options: Mapping[str, Any]) -> float:
    """The rate at a step, counted from 0. No step is wasted on a rate of zero."""
    warmup, decay, floor = (
        options.get(f"trainer.scheduler.{name}", 0) for name in ("warmup_steps", "decay_steps", "min_lr")
    )
    if step < warmup:
        share = (step + 1) / warmup
    elif options["trainer.scheduler.type"] == "cosine":
        share = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        share = min(1.0, (steps - step) / decay) if decay else 1.0
    return float(floor + share * (options["trainer.optim.lr"] - floor))
