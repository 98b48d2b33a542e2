"""The inner loop: multi-turn GRPO with LoRA on a job's environment."""

import asyncio
from pathlib import Path

import torch

from trainwright import JobFault, Training, derive_seed
from trainwright_torch.grpo import group_samples, grpo_step
from trainwright_torch.learner import Learner
from trainwright_torch.optimizing import learning_rate, make_optimizer
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Diverged, Request, Sampler


async def train(learner: Learner, training: Training, adapter: Path) -> None:
    settings, options = training.settings, training.recipe.options
    try:
        learner.add_adapter(options["trainer.model.lora.rank"], options["trainer.model.lora.alpha"], training.seed)
        optimizer = make_optimizer(learner.parameters(), options)
        for step in range(settings.steps):
            await _step(learner, optimizer, training, step)
    except Diverged as error:
        raise JobFault(f"training diverged: {error}") from error
    except RuntimeError as error:
        if "out of memory" in str(error) or "can't allocate memory" in str(error):
            raise JobFault(f"the settings exhausted the {learner.device.type} device's memory") from error
        raise
    learner.save_adapter(adapter)


async def _step(learner: Learner, optimizer: torch.optim.Optimizer, training: Training, step: int) -> None:
    settings, options = training.settings, training.recipe.options
    sampler = Sampler(learner, for_training=True)

    def policy(*place: int) -> SampledPolicy:
        return SampledPolicy(
            sampler,
            temperature=settings.temperature,
            max_tokens=settings.max_tokens,
            context=training.limits.context_tokens,
            seed=derive_seed(training.seed, "rollout", step, *place),
        )

    groups = await asyncio.gather(
        *(
            asyncio.gather(*(training.play(task, policy(group, i)) for i in range(settings.group_size)))
            for group, task in enumerate(training.tasks(step))
        )
    )
    samples = [
        sample for group in groups for sample in group_samples([(one.rollout.turns, one.reward) for one in group])
    ]
    rate = learning_rate(step, settings.steps, options)
    for parameters in optimizer.param_groups:
        parameters["lr"] = rate
    metrics = grpo_step(learner, optimizer, samples, settings.temperature, options["trainer.optim.max_norm"], sampler)
    if step == settings.steps - 1 and samples:
        # No rollout follows the last update, and a model that it broke is the job's fault, not the evaluator's.
        Sampler(learner).sample([Request(samples[0].tokens, 1, 0.0, frozenset())])
    played = [one for group in groups for one in group]
    training.report(step, played, sum(len(sample.tokens) for sample in samples), learning_rate=rate, **metrics)
