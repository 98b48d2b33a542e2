"""Tests of the GRPO update. Its log-probabilities and gradients are compared with ordinary transformers."""

import copy
import math
import random
import statistics

import peft
import pytest
import torch
import transformers

import trainwright as tw
from learners import (
    CPU,
    TEMPERATURE,
    make_learner,
    plugin_and_reference_gradients,
    reference_logprobs,
    reference_network,
    relative_gradient_error,
    sample_conversations,
)
from toy_models import SMOL, make_length_aware_toy, make_toy
from trainwright_torch.completion import CompletionRequest, DivergenceError
from trainwright_torch.config import Runtime
from trainwright_torch.grpo import grpo_step
from trainwright_torch.learner import Learner
from trainwright_torch.logprobs import compute_logprobs
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import samples_from_group, samples_from_turns


@pytest.fixture(params=["llama", "qwen3", "qwen2", "mistral", "SmolLM2"])
def learner(request, toy, tmp_path):
    """Return a learner for each code path.

    The Qwen3 toy has weights that float16 cannot hold, so they are not packed. Qwen2 has biases. Mistral runs through
    transformers' own layers instead of the fused decoder.
    """
    if request.param == "llama":
        model = toy
    elif request.param == "SmolLM2":
        model = SMOL
    elif request.param == "mistral":
        model = make_toy(tmp_path / "toy", "mistral", sliding_window=None)
    else:
        saved_as = torch.float32 if request.param == "qwen3" else torch.bfloat16
        model = make_toy(tmp_path / "toy", request.param, saved_as=saved_as)
    learner = make_learner(model)
    assert (learner.fused_decoder is None) == (request.param == "mistral")
    assert learner.uses_prefix_tree
    return learner


def take_adamw_step(learner, samples, learning_rate=1e-3):
    optimizer = torch.optim.AdamW(learner.trainable_parameters(), lr=learning_rate)
    return grpo_step(learner, optimizer, samples, TEMPERATURE, max_grad_norm=1.0)


async def assert_gradients_match(learner, *, reuse_sampling):
    actual, expected = await plugin_and_reference_gradients(learner, reuse_sampling=reuse_sampling)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


async def test_training_logprobs_match_the_sampler_and_transformers(learner):
    samples = []
    for turns in await sample_conversations(learner):
        samples += samples_from_turns(turns, advantage=1.0)
    assert len(samples) == 4
    network = reference_network(learner)
    with torch.no_grad():
        for sample, logprobs in zip(samples, compute_logprobs(learner, samples, TEMPERATURE), strict=True):
            expected = reference_logprobs(network, sample, TEMPERATURE)
            assert logprobs.tolist() == pytest.approx(sample.logprobs, abs=1e-3)
            assert logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("better, worse", [(0, 1), (1, 0)])
async def test_a_step_makes_the_better_conversation_likelier_and_the_worse_one_less_likely(toy, better, worse):
    learner = make_learner(toy)
    conversations = await sample_conversations(learner, count=2)
    rewards = {better: 0.9, worse: 0.6}
    samples = samples_from_group([(turns, rewards[index]) for index, turns in enumerate(conversations)])
    take_adamw_step(learner, samples, learning_rate=1e-4)
    with torch.no_grad():
        updated = compute_logprobs(learner, samples, TEMPERATURE)
    changes = [float(logprobs.sum()) - sum(sample.logprobs) for sample, logprobs in zip(samples, updated, strict=True)]
    assert changes[better] > 0.01
    assert changes[worse] < -0.01


@pytest.mark.parametrize("reuse_sampling", [True, False])
async def test_the_gradient_matches_a_policy_gradient_on_the_sampled_tokens(learner, reuse_sampling):
    await assert_gradients_match(learner, reuse_sampling=reuse_sampling)


@pytest.mark.parametrize("reuse_sampling", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral"])
async def test_the_bfloat16_gradient_is_close_to_the_float32_reference(tmp_path, architecture, reuse_sampling):
    learner = make_learner(make_toy(tmp_path / "toy", architecture), Runtime(device="cpu", dtype="bfloat16"))
    assert learner.network.dtype == torch.bfloat16
    assert await relative_gradient_error(learner, reuse_sampling=reuse_sampling) < 0.1


@pytest.mark.parametrize(
    "ratio, advantage, is_clipped",
    [(1.5, 1, True), (1.5, -1, False), (0.5, 1, False), (0.5, -1, True), (1.1, 1, False), (0.9, -1, False)],
)
async def test_the_importance_ratio_scales_the_gradient_unless_it_has_already_moved_too_far(
    toy, ratio, advantage, is_clipped
):
    learner = make_learner(toy)
    (turns,) = await sample_conversations(learner, count=1)
    (sample,) = samples_from_turns(turns, advantage)
    on_policy = take_adamw_step(learner, [sample], learning_rate=0)
    sample.logprobs = [logprob - math.log(ratio) for logprob in sample.logprobs]
    off_policy = take_adamw_step(learner, [sample], learning_rate=0)
    assert off_policy["grad_norm"] == pytest.approx(0 if is_clipped else ratio * on_policy["grad_norm"], rel=1e-3)
    assert off_policy["loss"] == pytest.approx(-advantage * (1 + 0.2 * advantage if is_clipped else ratio), rel=1e-3)


@pytest.mark.slow
def test_sampling_and_training_in_bfloat16_learn_as_much_as_in_float32(tmp_path):
    toy = make_length_aware_toy(tmp_path / "toy")

    def gain(dtype, seed):
        learner = Learner(tw.Model(name=toy, dialect="compact"), Runtime(device="cpu", dtype=dtype))
        learner.add_adapter(rank=8, alpha=32, seed=seed)
        optimizer, rng, lengths = torch.optim.AdamW(learner.trainable_parameters(), lr=0.01), random.Random(seed), []
        for _ in range(20):
            requests = [CompletionRequest([5, 6], 3, 1.0, frozenset(), random.Random(rng.random())) for _ in range(32)]
            sampler = Sampler(learner, for_training=True)
            sampler.sample(requests)
            turns = [tw.Turn(prompt_ids=(5, 6), sampled_ids=tuple(r.tokens), logprobs=r.logprobs) for r in requests]
            group = [([turn], -len(learner.tokenizer.decode(turn.sampled_ids))) for turn in turns]
            grpo_step(learner, optimizer, samples_from_group(group), 1.0, max_grad_norm=1.0, sampler=sampler)
            lengths.append(-statistics.fmean(reward for _, reward in group))
        return 1 - statistics.fmean(lengths[-5:]) / statistics.fmean(lengths[:2])

    full, half = (statistics.fmean(gain(dtype, seed) for seed in range(3)) for dtype in ("float32", "bfloat16"))
    assert full > 0.15 and half > 0.8 * full


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["q_proj"]}, {"rank_pattern": {"1.mlp.up_proj": 4}}, {"alpha_pattern": {"1.mlp.up_proj": 1}}],
    ids=["some layers", "two ranks", "two scalings"],
)
async def test_an_adapter_that_cannot_be_fused_runs_through_peft_until_it_is_dropped(toy, folder, options):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(toy), config).save_pretrained(folder)
    learner = Learner(tw.Model(name=toy, dialect="compact"), CPU)
    learner.load_adapter(folder, trainable=True)
    assert learner.fused_decoder is None
    await assert_gradients_match(learner, reuse_sampling=True)
    learner.drop_adapter()
    assert learner.fused_decoder is not None
    assert not learner.trainable_parameters()


async def test_equal_rewards_leave_the_weights_unchanged(toy):
    learner = make_learner(toy)
    before = copy.deepcopy(learner.trainable_parameters())
    samples = samples_from_group([(turns, 0.1) for turns in await sample_conversations(learner, count=3)])
    assert take_adamw_step(learner, samples)["samples_trained"] == 0
    assert all(map(torch.equal, before, learner.trainable_parameters()))


async def test_nan_weights_raise_in_sampling_and_in_training(toy):
    learner = make_learner(toy)
    first, second = await sample_conversations(learner, count=2)
    samples = samples_from_group([(first, 0), (second, 1)])
    learner.trainable_parameters()[0].data.fill_(torch.nan)
    with pytest.raises(DivergenceError):
        await sample_conversations(learner)
    with pytest.raises(DivergenceError):
        take_adamw_step(learner, samples)


def test_a_prompt_that_does_not_extend_the_previous_turn_starts_a_new_sample():
    turns = [
        tw.Turn(prompt_ids=(1,), sampled_ids=(2,)),
        tw.Turn(prompt_ids=(1, 2, 3), sampled_ids=(4,)),
        tw.Turn(prompt_ids=(1, 9), sampled_ids=(5,)),
    ]
    samples = samples_from_turns(turns, advantage=1.0)
    assert [(sample.tokens, sample.sampled_positions) for sample in samples] == [
        ((1, 2, 3, 4), [1, 3]),
        ((1, 9, 5), [2]),
    ]
