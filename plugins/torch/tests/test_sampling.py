"""Tests of the sampler, of the policy's token transcript, and of the evaluator's greedy decoding."""

import random
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import trainwright as tw
from learners import CPU, make_learner, sample_conversations
from toy_models import TOOL_TEMPLATE, make_toy
from trainwright_torch import TorchEvaluator
from trainwright_torch.completion import CompletionRequest, append_tokens
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import samples_from_turns


async def test_replies_do_not_depend_on_the_batch_or_on_the_cache(toy):
    learner = make_learner(toy)
    (alone,) = await sample_conversations(learner, count=1)
    learner.sizes.cached_tokens = 100  # This low limit makes requests wait, and makes the sampler evict nodes.
    sampler = Sampler(learner)
    await sample_conversations(learner, count=6, temperature=1.5, sampler=sampler)
    batched, *_ = await sample_conversations(learner, count=6, sampler=sampler)
    assert [turn.sampled_ids for turn in batched] == [turn.sampled_ids for turn in alone]


def test_tokens_are_drawn_with_the_models_probabilities(toy):
    requests = [
        CompletionRequest([5, 6, 7], max_tokens=1, temperature=0.2, stop_tokens=frozenset(), rng=random.Random(seed))
        for seed in range(2000)
    ]
    Sampler(make_learner(toy)).sample(requests)
    likeliest = max(requests, key=lambda request: request.logprobs)
    probability = torch.tensor(likeliest.logprobs[0]).exp().item()
    frequency = sum(request.tokens == likeliest.tokens for request in requests) / len(requests)
    assert 0.03 < probability < 0.97
    assert frequency == pytest.approx(probability, abs=0.035)


def parallel_cumsum(values, dim):
    """Add in a tree, as a GPU does. Each entry is then rounded in its own way, so adding zero can change a sum."""
    assert dim == -1
    for distance in (2**power for power in range(values.shape[-1].bit_length())):
        values = values + torch.nn.functional.pad(values, (distance, 0))[..., :-distance]
    return values


def test_a_token_without_probability_is_never_drawn_however_the_sums_are_rounded(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cumsum", parallel_cumsum)
    generator = torch.Generator().manual_seed(0)
    is_allowed = torch.rand(200, 8192, generator=generator) < 0.003
    logits = torch.randn(200, 8192, generator=generator).masked_fill(~is_allowed, -torch.inf)
    highest_draw = SimpleNamespace(random=lambda: 0.0)
    requests = [CompletionRequest([5], 1, 1.0, frozenset(), highest_draw) for _ in logits]
    append_tokens(requests, logits)
    assert all(row[request.tokens[0]] for row, request in zip(is_allowed, requests, strict=True))


async def test_the_evaluator_decodes_like_peft_from_a_saved_adapter_or_a_full_model(toy, folder):
    learner = make_learner(toy)
    for parameter in learner.trainable_parameters():
        parameter.data.normal_(std=0.3)
    learner.save_adapter(folder / "adapter")

    async def greedy_reply(weights_folder):
        async with TorchEvaluator(CPU).serve(learner.source, weights_folder, tw.Limits(max_tokens=6)) as serving:
            return await serving.policy().act([{"role": "user", "content": "Hello"}], ())

    with_adapter = await greedy_reply(folder / "adapter")
    without_adapter = await greedy_reply(None)
    network = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(toy), folder / "adapter")
    generated = network.generate(torch.tensor([with_adapter.prompt_ids]), max_new_tokens=6, do_sample=False)
    assert with_adapter.sampled_ids == tuple(generated[0, -6:].tolist())
    assert with_adapter.sampled_ids != without_adapter.sampled_ids

    network.merge_and_unload().save_pretrained(folder / "merged")
    learner.tokenizer.save_pretrained(folder / "merged")
    from_full_model = await greedy_reply(folder / "merged")
    assert from_full_model.text == with_adapter.text


def test_the_next_prompt_follows_the_chat_template_and_keeps_the_sampled_token_ids(toy):
    learner = make_learner(toy)
    transcript = learner.new_transcript()
    messages = [{"role": "user", "content": "Hi"}]
    # The tokenizer would never split "hello" into letters, so tokenizing the text again would change these ids.
    letter_tokens = [token for letter in "hello" for token in transcript.encode(letter)]
    finished_reply = [*letter_tokens, transcript.end]
    truncated_reply = letter_tokens
    for reply in (finished_reply, truncated_reply):
        turn = transcript.record(transcript.prompt(messages, ()), reply, (), full=False)
        messages = [*messages, {"role": "assistant", "content": turn.text}, {"role": "user", "content": "42"}]

    prompt = transcript.prompt(messages, ())
    expected_text = learner.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert learner.tokenizer.decode(prompt) == expected_text
    assert prompt[: len(turn.prompt_ids) + 5] == (*turn.prompt_ids, *letter_tokens)


async def test_a_chat_template_that_rewrites_earlier_turns_still_gives_one_sample(tmp_path):
    learner = make_learner(make_toy(tmp_path / "native", "qwen3", TOOL_TEMPLATE))
    (turns,) = await sample_conversations(learner, count=1, tools=[tw.Tool("calc", "Calculate.")])
    (sample,) = samples_from_turns(turns, advantage=1.0)
    text = learner.tokenizer.decode(sample.tokens)
    assert (text.count("Calculate."), text.count("<think></think>")) == (1, 3)


async def test_a_chat_template_that_ignores_tools_is_rejected(toy):
    with pytest.raises(tw.InfrastructureFault, match="ignores tools"):
        await sample_conversations(make_learner(toy), count=1, tools=[tw.Tool("calc", "Calculate.")])


async def test_a_full_context_ends_the_conversation(toy):
    policy = SampledPolicy(Sampler(make_learner(toy)), temperature=1, max_tokens=8, context_tokens=10)
    assert await policy.act([{"role": "user", "content": "word " * 20}], ()) == tw.Turn(stop_reason="context")
