"""The optimizer and the learning-rate schedule of a job.

`options` is always `Recipe.options`: the job's `[prime_rl]` settings by dotted key, with the defaults filled in.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from trainwright import SftStage, Training

_SFT_WARMUP_SHARE = 0.03


def make_optimizer(parameters: list[torch.nn.Parameter], options: Mapping[str, Any]) -> torch.optim.Optimizer:
    """Return the SGD or AdamW optimizer that the `trainer.optim.*` options describe."""

    def option(name: str) -> float:
        return float(options[f"trainer.optim.{name}"])

    learning_rate = option("lr")
    weight_decay = option("weight_decay")
    if options["trainer.optim.type"] == "sgd":
        momentum = option("momentum")
        nesterov = bool(option("nesterov")) and momentum != 0  # Torch rejects Nesterov without momentum.
        return torch.optim.SGD(
            parameters, lr=learning_rate, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov
        )
    betas = (option("betas1"), option("betas2"))
    return torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=weight_decay, betas=betas, fused=True)


def schedule_options(training: Training) -> Mapping[str, Any]:
    """Return a stage's options. Unless the job chooses a scheduler, an sft stage warms up and then decays linearly."""
    options = training.recipe.options
    if not isinstance(training.stage, SftStage) or "trainer.scheduler.type" in training.settings.prime_rl:
        return options
    steps = training.settings.steps
    warmup_steps = int(_SFT_WARMUP_SHARE * steps)
    schedule = {"type": "linear", "warmup_steps": warmup_steps, "decay_steps": steps - warmup_steps}
    return options | {f"trainer.scheduler.{key}": value for key, value in schedule.items()}


def learning_rate_at(step: int, total_steps: int, options: Mapping[str, Any]) -> float:
    """Return the learning rate for a step, counted from 0.

    Warm-up starts above the minimum rate and decay ends above it, so no step is wasted on a rate of zero.
    """
    warmup_steps = options.get("trainer.scheduler.warmup_steps", 0)
    decay_steps = options.get("trainer.scheduler.decay_steps", 0)
    min_rate = options.get("trainer.scheduler.min_lr", 0)
    peak_rate = options["trainer.optim.lr"]
    if step < warmup_steps:
        fraction = (step + 1) / warmup_steps
    elif options["trainer.scheduler.type"] == "cosine":
        fraction = (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2
    elif decay_steps:
        fraction = min(1.0, (total_steps - step) / decay_steps)
    else:
        fraction = 1.0
    return float(min_rate + fraction * (peak_rate - min_rate))
