"""One step of each training method of the inner loop: it gathers a batch, updates the adapter and records the step."""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from trainwright import JobFault, Training, derive_seed
from trainwright_torch.grpo import add_reference_logprobs, grpo_step, supervised_step
from trainwright_torch.learner import Learner
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import Sample, samples_from_group, samples_from_turns


class Steps:
    """Takes the steps of one stage."""

    def __init__(self, learner: Learner, optimizer: torch.optim.Optimizer, training: Training) -> None:
        self._learner = learner
        self._optimizer = optimizer
        self._training = training
        self._max_grad_norm: float = training.recipe.options["trainer.optim.max_norm"]
        rules = training.recipe.rules
        # A tiny model may never write a bare label by itself, and then no rollout would earn a reward to learn from.
        self._choices = rules.choices if rules.plain else ()
        self.latest_tokens: Sequence[int] = ()
        """The tokens of one sample of the latest step."""

    async def sft(self, step: int, learning_rate: float) -> float:
        """Imitate a batch of demonstrations, and return the step's reward."""
        training = self._training
        samples = []
        for demonstration in await training.demonstrations(step):
            samples += samples_from_turns(self._learner.new_transcript().replay(demonstration), advantage=1.0)
        longest = max(len(sample.tokens) for sample in samples)
        if longest > training.limits.context_tokens:
            raise JobFault(
                f"a demonstration has {longest} tokens, and the task's context_tokens is "
                f"{training.limits.context_tokens}: shorten the demonstration, or raise that limit"
            )
        if longest > self._learner.max_positions:
            positions = self._learner.max_positions
            raise JobFault(f"a demonstration has {longest} tokens, and the model has {positions} positions: shorten it")
        metrics = supervised_step(self._learner, self._optimizer, samples, self._max_grad_norm)
        reward = math.exp(-metrics["loss"])
        training.record(step, reward, {}, self._count_tokens(samples), 0, learning_rate=learning_rate, **metrics)
        return reward

    async def grpo(
        self, step: int, learning_rate: float, kl_penalty: float, reference: Sequence[torch.Tensor]
    ) -> float:
        """Sample a group of rollouts for each item and learn from them, and return their mean reward.

        `reference` holds the values of the trainable parameters that `kl_penalty` keeps the model close to.
        """
        training, settings = self._training, self._training.settings
        sampler = Sampler(self._learner, for_training=True)
        playing_groups = []
        for group_index, item in enumerate(await training.items(step)):
            seeds = [derive_seed(training.seed, "rollout", step, group_index, i) for i in range(settings.group_size)]
            playing_groups.append(asyncio.gather(*(training.play(item, self._policy(sampler, seed)) for seed in seeds)))
        groups = await asyncio.gather(*playing_groups)

        samples = []
        for group in groups:
            samples += samples_from_group([(scored.rollout.turns, scored.reward) for scored in group])
        if self._choices:
            for sample in samples:
                sample.choices = sampler.token_choices(self._choices)
        if kl_penalty and samples:
            with self._parameters_set_to(reference):
                add_reference_logprobs(self._learner, samples, settings.temperature)
        metrics = grpo_step(
            self._learner, self._optimizer, samples, settings.temperature, self._max_grad_norm, sampler, kl_penalty
        )
        rollouts = [scored for group in groups for scored in group]
        training.report(step, rollouts, self._count_tokens(samples), learning_rate=learning_rate, **metrics)
        return math.fsum(scored.reward for scored in rollouts) / len(rollouts)

    def _count_tokens(self, samples: Sequence[Sample]) -> int:
        self.latest_tokens = samples[0].tokens if samples else ()
        return sum(len(sample.tokens) for sample in samples)

    def _policy(self, sampler: Sampler, seed: int) -> SampledPolicy:
        settings = self._training.settings
        return SampledPolicy(
            sampler,
            temperature=settings.temperature,
            max_tokens=settings.max_tokens,
            context_tokens=self._training.limits.context_tokens,
            seed=seed,
            choices=self._choices,
        )

    @contextlib.contextmanager
    def _parameters_set_to(self, values: Sequence[torch.Tensor]) -> Iterator[None]:
        parameters = self._learner.trainable_parameters()
        current = [parameter.data for parameter in parameters]
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value.to(parameter.device)
        try:
            yield
        finally:
            for parameter, value in zip(parameters, current, strict=True):
                parameter.data = value
