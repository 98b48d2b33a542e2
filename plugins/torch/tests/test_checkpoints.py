"""Tests of training from the hidden states that sampling saved."""

import collections
import dataclasses
import itertools
import random

import pytest
import torch

from learners import gradient_of, make_learner, reference_logprobs, reference_network, sample_with_advantages
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.fused_linear import FusedLinear
from trainwright_torch.grpo import grpo_step
from trainwright_torch.sampler import Sampler

PROMPTS = [[*range(20, 40), group] for group in (7, 8) for _ in range(3)]


def sample_replies(sampler, prompts=PROMPTS, max_tokens=40, stop_tokens=()):
    requests = [
        CompletionRequest(prompt, max_tokens, 1.0, frozenset(stop_tokens), random.Random(index))
        for index, prompt in enumerate(prompts)
    ]
    return sample_with_advantages(sampler, requests)


@pytest.fixture
def train(monkeypatch):
    """Return a function that checks a step's gradient against transformers, and says whether it used checkpoints."""
    multiplied, multiply = collections.Counter(), FusedLinear.multiply

    def counting(linear, inputs):
        multiplied[linear] += len(inputs)
        return multiply(linear, inputs)

    monkeypatch.setattr(FusedLinear, "multiply", counting)

    def train(sampler, samples):
        learner, network = sampler.learner, reference_network(sampler.learner)
        loss = -sum(sample.advantage * reference_logprobs(network, sample, 1.0).sum() for sample in samples)
        (loss / sum(len(sample.sampled_positions) for sample in samples)).backward()

        multiplied.clear()
        metrics = grpo_step(learner, torch.optim.SGD(learner.trainable_parameters(), lr=0), samples, 1.0, 1e9, sampler)
        assert metrics["logprob_gap"] < 1e-3
        torch.testing.assert_close(gradient_of(learner.network), gradient_of(network), atol=1e-5, rtol=1e-3)
        return not any(multiplied[down_projection] for down_projection in learner.fused_decoder._linears[-1])

    return train


def new_sampler(toy, **sizes):
    learner = make_learner(toy)
    learner.sizes = dataclasses.replace(learner.sizes, **sizes)
    return Sampler(learner, for_training=True)


@pytest.mark.parametrize("pass_tokens", [1024, 16])
def test_training_starts_from_the_checkpoints_in_one_pass_or_in_many(toy, train, pass_tokens):
    sampler = new_sampler(toy, pass_tokens=pass_tokens)
    assert train(sampler, sample_replies(sampler))


def test_the_checkpoints_of_earlier_turns_survive_when_later_turns_need_more_room(toy, train):
    sampler = new_sampler(toy)
    first = sample_replies(sampler, max_tokens=5)
    second = sample_replies(sampler, [[*sample.tokens, 9, 9] for sample in first])
    assert train(sampler, first + second)


def test_short_replies_are_checkpointed_although_their_limit_would_not_fit(toy, train):
    sampler = new_sampler(toy, checkpointed_tokens=200)
    assert train(sampler, sample_replies(sampler, max_tokens=500, stop_tokens=range(0, 50_000, 3)))


@pytest.mark.parametrize("sizes", [{"checkpointed_tokens": 10}, {"checkpointed_tokens": 200}, {"cached_tokens": 150}])
def test_a_step_that_outgrows_its_memory_trains_without_checkpoints(toy, train, sizes):
    sampler = new_sampler(toy, **sizes)
    assert not train(sampler, sample_replies(sampler))


def test_a_sample_from_another_sampler_makes_the_step_train_without_checkpoints(toy, train):
    sampler = new_sampler(toy)
    foreign = sample_replies(Sampler(sampler.learner), [[5, 6]])
    assert not train(sampler, sample_replies(sampler) + foreign)


def test_a_backward_pass_that_runs_out_of_memory_is_repeated_from_the_same_checkpoints(toy, train, monkeypatch):
    sampler = new_sampler(toy)
    samples, before = sample_replies(sampler), sampler.learner.sizes.pass_tokens
    calls, input_gradient = itertools.count(), FusedLinear.input_gradient

    def failing_once(linear, gradient):
        if next(calls) == 5:
            raise MemoryError
        return input_gradient(linear, gradient)

    monkeypatch.setattr(FusedLinear, "input_gradient", failing_once)
    assert train(sampler, samples)
    assert sampler.learner.sizes.pass_tokens == before // 2
