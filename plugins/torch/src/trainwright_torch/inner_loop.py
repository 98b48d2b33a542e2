"""The inner loop: trains the small model with multi-turn GRPO and LoRA on a job's environment."""

import asyncio
from pathlib import Path

import torch

from trainwright import JobFault, Training, derive_seed
from trainwright_torch.grpo import grpo_step, samples_from_group
from trainwright_torch.learner import Learner
from trainwright_torch.optimizer import learning_rate_at, make_optimizer
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import CompletionRequest, DivergenceError, Sampler


async def train(learner: Learner, training: Training, adapter_folder: Path) -> None:
    """Train a new adapter for the job, and save it in `adapter_folder`.

    Raises JobFault if training diverges or runs out of memory, because the job's settings cause both.
    """
    options = training.recipe.options
    try:
        learner.add_adapter(options["trainer.model.lora.rank"], options["trainer.model.lora.alpha"], training.seed)
        for stage in training.stages():
            # A stage continues from the adapter, but starts its own optimizer and learning-rate schedule.
            optimizer = make_optimizer(learner.trainable_parameters(), stage.recipe.options)
            for step in range(stage.settings.steps):
                await _train_step(learner, optimizer, stage, step)
    except DivergenceError as error:
        raise JobFault(f"training diverged: {error}. Lower the job's learning_rate") from error
    except RuntimeError as error:
        if "out of memory" in str(error) or "can't allocate memory" in str(error):
            raise JobFault(
                f"the job's settings exhausted the {learner.device.type} device's memory. "
                "Lower its batch_size or max_tokens"
            ) from error
        raise
    learner.save_adapter(adapter_folder)


async def _train_step(learner: Learner, optimizer: torch.optim.Optimizer, training: Training, step: int) -> None:
    """Sample a group of rollouts for each of the step's items, update the adapter, and report the step."""
    settings = training.settings
    options = training.recipe.options
    sampler = Sampler(learner, for_training=True)
    playing_groups = []
    for group_index, item in enumerate(await training.items(step)):
        seeds = [derive_seed(training.seed, "rollout", step, group_index, i) for i in range(settings.group_size)]
        playing = [training.play(item, _rollout_policy(sampler, training, seed)) for seed in seeds]
        playing_groups.append(asyncio.gather(*playing))
    groups = await asyncio.gather(*playing_groups)

    samples = []
    for group in groups:
        samples += samples_from_group([(scored.rollout.turns, scored.reward) for scored in group])

    learning_rate = learning_rate_at(step, settings.steps, options)
    for parameter_group in optimizer.param_groups:
        parameter_group["lr"] = learning_rate
    metrics = grpo_step(learner, optimizer, samples, settings.temperature, options["trainer.optim.max_norm"], sampler)

    if step == settings.steps - 1 and samples:
        # No rollout follows the last update, so sample one token to see whether that update broke the model.
        # Otherwise the evaluator would find the NaNs, and the failure would not count as the job's fault.
        request = CompletionRequest(samples[0].tokens, max_tokens=1, temperature=0.0, stop_tokens=frozenset())
        Sampler(learner).sample([request])

    rollouts = [scored for group in groups for scored in group]
    token_count = sum(len(sample.tokens) for sample in samples)
    training.report(step, rollouts, token_count, learning_rate=learning_rate, **metrics)


def _rollout_policy(sampler: Sampler, training: Training, seed: int) -> SampledPolicy:
    return SampledPolicy(
        sampler,
        temperature=training.settings.temperature,
        max_tokens=training.settings.max_tokens,
        context_tokens=training.limits.context_tokens,
        seed=seed,
    )
