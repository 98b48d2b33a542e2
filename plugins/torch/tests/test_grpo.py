"""The tree-based sampler and trainer, held to plain transformers."""

import copy
import random

import peft
import pytest
import torch
import transformers

import trainwright as tw
from learners import CPU, both_gradients, gradient_error, learner_of, plain, plain_logprobs, talk
from toy_models import SMOL, TOOL_TEMPLATE, make_toy
from trainwright.jobs.prime_rl import options_in_force
from trainwright_torch import TorchEvaluator
from trainwright_torch.config import Runtime
from trainwright_torch.grpo import group_samples, grpo_step, logprobs, samples_of
from trainwright_torch.learner import Learner
from trainwright_torch.optimizing import learning_rate, make_optimizer
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.projection import Projection
from trainwright_torch.sampler import Diverged, Request, Sampler


def in_force(options):
    return options_in_force(tw.JobSettings(base_model="m", learning_rate=1, prime_rl=options), tw.Limits())


@pytest.fixture(params=["llama", "qwen3", "qwen2", "mistral", "SmolLM2"])
def learner(request, toy, tmp_path):
    """Qwen3's weights are too fine to pack, Qwen2 has biases, and Mistral runs through transformers' own layers."""
    saved_as = torch.float32 if request.param == "qwen3" else torch.bfloat16
    known = {"llama": toy, "SmolLM2": SMOL}.get(request.param)
    learner = learner_of(known or make_toy(tmp_path / "toy", request.param, saved_as=saved_as))
    assert (learner.stack is None) == (request.param == "mistral")
    return learner


async def test_the_trainers_log_probabilities_match_the_samplers_and_plain_transformers(learner):
    samples = [sample for turns in await talk(learner) for sample in samples_of(turns, 1.0)]
    assert len(samples) == 4
    network = plain(learner)
    with torch.no_grad():
        for sample, trained in zip(samples, logprobs(learner, samples, 0.8), strict=True):
            assert trained.tolist() == pytest.approx(sample.logprobs, abs=1e-3)
            assert trained.tolist() == pytest.approx(plain_logprobs(network, sample, 0.8).tolist(), abs=1e-3)


@pytest.mark.parametrize("better", [0, 1])
async def test_a_step_raises_the_log_probability_of_the_better_episode(toy, better):
    learner = learner_of(toy)
    episodes = await talk(learner, 2)
    samples = group_samples([(turns, 0.9 if index == better else 0.6) for index, turns in enumerate(episodes)])
    grpo_step(learner, torch.optim.AdamW(learner.parameters(), lr=1e-4), samples, 0.8, 1.0)
    with torch.no_grad():
        change = [
            float(now.sum()) - sum(s.logprobs) for s, now in zip(samples, logprobs(learner, samples, 0.8), strict=True)
        ]
    assert change[better] > 0.01 and change[1 - better] < -0.01


async def test_the_gradient_is_that_of_a_plain_loss_on_the_models_own_tokens(learner):
    torch.testing.assert_close(*await both_gradients(learner, reuse=True), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral"])
async def test_the_gradient_in_bfloat16_is_close_to_a_plain_one_in_float32(tmp_path, architecture):
    learner = learner_of(make_toy(tmp_path / "toy", architecture), Runtime(device="cpu", dtype="bfloat16"))
    assert learner.network.dtype == torch.bfloat16
    assert await gradient_error(learner) < 0.1


@pytest.mark.parametrize("nodes_a_pass, reuse, products", [(1024, True, 0), (1024, False, 8), (70, True, 16)])
async def test_training_multiplies_only_what_sampling_has_not_kept(toy, monkeypatch, nodes_a_pass, reuse, products):
    learner, multiplied, call = learner_of(toy), [], Projection.__call__
    learner.nodes_a_pass = nodes_a_pass

    def counted(projection, rows, known=None):
        multiplied.append(torch.is_grad_enabled() and known is None and projection is not learner.stack.head)
        return call(projection, rows, known)

    monkeypatch.setattr(Projection, "__call__", counted)
    torch.testing.assert_close(*await both_gradients(learner, reuse=reuse), atol=1e-5, rtol=1e-3)
    assert sum(multiplied) >= products and bool(sum(multiplied)) == bool(products)


async def test_an_adapter_of_another_shape_runs_through_peft(toy, folder):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(toy), config).save_pretrained(folder)
    learner = Learner(tw.Model(name=toy, dialect="compact"), CPU)
    learner.load_adapter(folder, trainable=True)
    torch.testing.assert_close(*await both_gradients(learner, reuse=True), atol=1e-5, rtol=1e-3)
    learner.drop_adapter()
    assert learner.stack and not learner.parameters()


async def test_equal_rewards_change_nothing(toy):
    learner = learner_of(toy)
    before = copy.deepcopy(learner.parameters())
    samples = group_samples([(turns, 0.1) for turns in await talk(learner, 3)])
    assert grpo_step(learner, torch.optim.AdamW(learner.parameters()), samples, 0.8, 1.0)["samples_trained"] == 0
    assert all(map(torch.equal, before, learner.parameters()))


async def test_nan_is_noticed_in_sampling_and_in_training(toy):
    learner = learner_of(toy)
    samples = group_samples(list(zip(await talk(learner, 2), [0, 1], strict=True)))
    learner.parameters()[0].data.fill_(torch.nan)
    with pytest.raises(Diverged):
        await talk(learner)
    with pytest.raises(Diverged):
        grpo_step(learner, torch.optim.AdamW(learner.parameters()), samples, 0.8, 1.0)


async def test_replies_do_not_depend_on_the_batch_or_on_what_is_cached(toy):
    learner = learner_of(toy)
    (alone,) = await talk(learner, 1)
    learner.nodes_a_pass = 8
    sampler = Sampler(learner)
    await talk(learner, 6, temperature=1.5, sampler=sampler)
    together = (await talk(learner, 6, sampler=sampler))[0]
    assert [turn.sampled_ids for turn in together] == [turn.sampled_ids for turn in alone]


def test_tokens_are_drawn_with_the_models_probabilities(toy):
    requests = [Request([5, 6, 7], 1, 0.2, frozenset(), random.Random(seed)) for seed in range(2000)]
    Sampler(learner_of(toy)).sample(requests)
    likeliest = max(requests, key=lambda request: request.logprobs)
    probability = torch.tensor(likeliest.logprobs[0]).exp().item()
    assert 0.03 < probability < 0.97
    assert sum(request.tokens == likeliest.tokens for request in requests) / 2000 == pytest.approx(
        probability, abs=0.035
    )


async def test_the_evaluator_decodes_as_peft_does_with_the_saved_adapter_or_whole_model(toy, folder):
    learner = learner_of(toy)
    for parameter in learner.parameters():
        parameter.data.normal_(std=0.3)
    learner.save_adapter(folder / "adapter")
    turns = []
    for adapter in (folder / "adapter", None):
        async with TorchEvaluator(CPU).serve(learner.source, adapter, tw.Limits(max_tokens=6)) as serving:
            turns.append(await serving.policy().act([{"role": "user", "content": "Hello"}], ()))
    network = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(toy), folder / "adapter")
    expected = network.generate(torch.tensor([turns[0].prompt_ids]), max_new_tokens=6, do_sample=False)[0, -6:]
    assert turns[0].sampled_ids == tuple(expected.tolist()) != turns[1].sampled_ids
    network.merge_and_unload().save_pretrained(folder / "whole")
    learner.tokenizer.save_pretrained(folder / "whole")
    async with TorchEvaluator(CPU).serve(learner.source, folder / "whole", tw.Limits(max_tokens=6)) as serving:
        assert (await serving.policy().act([{"role": "user", "content": "Hello"}], ())).text == turns[0].text


def test_appended_tokens_spell_the_chat_template_but_keep_the_sampled_ids(toy):
    learner = learner_of(toy)
    transcript, tokenizer = learner.transcript(), learner.tokenizer
    messages = [{"role": "user", "content": "Hi"}]
    by_letter = [token for letter in "hello" for token in transcript.encode(letter)]
    for sampled in ([*by_letter, transcript.end], by_letter):
        turn = transcript.record(transcript.prompt(messages, ()), sampled, (), full=False)
        messages = [*messages, {"role": "assistant", "content": turn.text}, {"role": "user", "content": "42"}]
    prompt = transcript.prompt(messages, ())
    assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert prompt[: len(turn.prompt_ids) + 5] == (*turn.prompt_ids, *by_letter)


async def test_a_template_that_rewrites_history_still_gives_one_sample(toy, tmp_path):
    tools = [tw.Tool("calc", "Calculate.")]
    learner = learner_of(make_toy(tmp_path / "native", "qwen3", TOOL_TEMPLATE))
    (sample,) = samples_of((await talk(learner, 1, tools=tools))[0], 1.0)
    text = learner.tokenizer.decode(sample.tokens)
    assert (text.count("Calculate."), text.count("<think></think>")) == (1, 3)
    with pytest.raises(tw.InfrastructureFault, match="ignores tools"):
        await talk(learner_of(toy), 1, tools=tools)


def test_a_broken_prefix_starts_a_new_sample():
    turns = [tw.Turn(prompt_ids=p, sampled_ids=s) for p, s in [((1,), (2,)), ((1, 2, 3), (4,)), ((1, 9), (5,))]]
    assert [(s.tokens, s.own) for s in samples_of(turns, 1.0)] == [((1, 2, 3, 4), [1, 3]), ((1, 9, 5), [2])]


async def test_a_full_context_ends_a_conversation(toy):
    policy = SampledPolicy(Sampler(learner_of(toy)), temperature=1, max_tokens=8, context=10)
    assert await policy.act([{"role": "user", "content": "word " * 20}], ()) == tw.Turn(stop_reason="context")


def test_an_architecture_that_the_tree_would_get_wrong_is_refused(tmp_path):
    with pytest.raises(tw.InfrastructureFault, match="not supported"):
        learner_of(make_toy(tmp_path / "scaled", "granite", logits_scaling=8.0))


@pytest.mark.parametrize(
    "options, rates",
    [
        ({}, [1, 1, 1, 1]),
        ({"type": "linear", "warmup_steps": 2, "decay_steps": 2}, [0.5, 1, 1, 0.5]),
        ({"type": "cosine", "warmup_steps": 2, "min_lr": 0.5}, [0.75, 1, 1, 0.75]),
    ],
)
def test_the_schedules(options, rates):
    options = {f"trainer.scheduler.{key}": value for key, value in options.items()}
    assert [learning_rate(step, 4, in_force(options)) for step in range(4)] == pytest.approx(rates)


def test_the_optimizers_options():
    options = {"trainer.optim.type": "sgd", "trainer.optim.momentum": 0, "trainer.optim.weight_decay": 0.5}
    optimizer = make_optimizer([torch.nn.Parameter(torch.ones(1))], in_force(options))
    assert (type(optimizer), optimizer.defaults["momentum"], optimizer.defaults["weight_decay"]) == (
        torch.optim.SGD,
        0,
        0.5,
    )
