"""The functions that tests call in the process of the pretend GPU, which cannot import a test module."""

import asyncio
import random

import torch

import pretend_gpu
from learners import CPU, make_learner, relative_gradient_error
from trainwright_torch import learner as learner_module
from trainwright_torch import memory
from trainwright_torch.choices import TokenChoices
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.config import Runtime
from trainwright_torch.grpo import add_reference_logprobs, grpo_step, supervised_step
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import Sample


def use_pretend_gpu():
    device = pretend_gpu.install()
    learner_module.pick_device = lambda requested: device
    for sizes in (memory._LARGEST_PASS, memory._LOGITS_PER_CHUNK):
        sizes[device.type] = sizes["cuda"]


def add_tensors_of_two_devices():
    torch.ones(2, device=pretend_gpu.NAME) + torch.ones(2)


def sample_and_train(toy):
    """Return the device, whether the model runs on a tree, the replies and the metrics of both methods."""
    learner = make_learner(toy, CPU)
    learner.sizes.cached_tokens = 100  # This makes requests wait, and makes the sampler evict nodes.
    choices = TokenChoices([[30, 31, 2], [30, 32, 2]])
    requests = [
        CompletionRequest([5, 6, 7 + seed // 2], 35, temperature, frozenset([2]), random.Random(seed), allowed)
        for seed, (temperature, allowed) in enumerate([(0.8, None), (0.8, None), (0.0, None), (0.8, choices)])
    ]
    Sampler(learner).sample(requests)
    samples = [
        Sample(index - 1.5, tuple(each.sequence), list(range(3, len(each.sequence))), each.logprobs)
        for index, each in enumerate(requests)
    ]
    samples[-1].choices = choices
    optimizer = torch.optim.AdamW(learner.trainable_parameters(), lr=1e-3)
    add_reference_logprobs(learner, samples, 0.8)
    sft = supervised_step(learner, optimizer, samples)
    grpo = grpo_step(learner, optimizer, samples, 0.8, 1.0, kl_penalty=0.1)
    return learner.device.type, learner.uses_prefix_tree, [request.tokens for request in requests], sft, grpo


def gradient_error_in_bfloat16(toy):
    return asyncio.run(relative_gradient_error(make_learner(toy, Runtime(dtype="bfloat16"))))
