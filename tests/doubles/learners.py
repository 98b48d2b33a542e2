"""Helpers that compare the torch plugin's `Learner` with a reference: ordinary transformers and PEFT."""

import asyncio
import copy
import random

import torch

import trainwright as tw
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.config import Runtime
from trainwright_torch.grpo import grpo_step, supervised_step
from trainwright_torch.learner import Learner
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import Sample, samples_from_group

CPU = Runtime(device="cpu", dtype="float32")
TEMPERATURE = 0.8
ARCHITECTURES = {"llama": {}, "qwen3": {}, "gpt_neox": {}, "mistral": {"sliding_window": 8}}
"""The first two take the fused decoder, the third only the prefix tree, and the last the general path."""
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOW,
    "gemma4_text": WINDOW | {"global_head_dim": 8, "hidden_size_per_layer_input": 0},
    "gpt2": {},
    "gpt_neox": {},
    "bloom": {},
    "granite": {"logits_scaling": 8.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "mistral": {"sliding_window": 8},
    "olmo3": WINDOW,
    "phi3": {"pad_token_id": 0},
    "qwen3_5_text": LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_moe": EXPERTS,
    "smollm3": {"pad_token_id": 0, "bos_token_id": 1},
}
ON_THE_FAST_PATH = {"gpt2", "gpt_neox", "phi3", "qwen3_moe", "smollm3"}


def make_learner(model_name, runtime=CPU):
    """Return a learner whose LoRA adapter has random weights."""
    learner = Learner(tw.Model(name=model_name, dialect="compact"), runtime)
    learner.add_adapter(rank=4, alpha=8, seed=0)
    # A new adapter changes no output, so it would hide code that ignores the adapter.
    for parameter in learner.trainable_parameters():
        parameter.data.normal_(std=0.02)
    return learner


def reference_network(learner):
    """Return a copy of the learner's model and adapter that uses transformers' own attention."""
    network = copy.deepcopy(learner.network)
    network.set_attn_implementation("eager")
    return network


def reference_logprobs(network, sample, temperature):
    """Return the log-probabilities of a sample's sampled tokens, from a forward pass over that sample alone."""
    logits = network(torch.tensor([sample.tokens], device=network.device)).logits[0]
    logprobs = torch.log_softmax(logits / temperature, -1)
    return torch.stack([logprobs[position - 1, sample.tokens[position]] for position in sample.sampled_positions])


async def sample_conversations(learner, count=4, temperature=TEMPERATURE, tools=(), sampler=None):
    """Return the turns of `count` three-turn conversations, which share a prefix and then diverge."""
    sampler = sampler or Sampler(learner)

    async def converse(seed):
        policy = SampledPolicy(sampler, temperature=temperature, max_tokens=3 + seed % 3, context_tokens=512, seed=seed)
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Count to {seed % 2}."}]
        for number in range(3):
            turn = await policy.act(messages, tools)
            messages += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": f"Result {number}"}]
        return policy.transcript.turns

    return await asyncio.gather(*(converse(seed) for seed in range(count)))


async def plugin_and_reference_gradients(learner, *, reuse_sampling):
    """Return the plugin's gradients for one GRPO step, and the reference gradients.

    The reference is the policy-gradient loss in float32, on each sequence alone. With `reuse_sampling`, the plugin may
    use the hidden states from sampling as checkpoints.
    """
    sampler = Sampler(learner, for_training=reuse_sampling)
    conversations = await sample_conversations(learner, sampler=sampler)
    # The first conversation appears twice, so two samples share all their tree nodes.
    group = list(zip([*conversations, conversations[0]], [1.0, 0.0, 0.5, 0.2, 1.0], strict=True))
    samples = samples_from_group(group)
    tokens_with_loss = [samples[0].tokens[position] for position in samples[0].sampled_positions]
    assert tokens_with_loss == [token for turn in conversations[0] for token in turn.sampled_ids]

    network = reference_network(learner).float()
    loss = -sum(sample.advantage * reference_logprobs(network, sample, TEMPERATURE).sum() for sample in samples)
    token_count = sum(len(sample.sampled_positions) for sample in samples)
    (loss / token_count).backward()
    reference_gradients = [parameter.grad for parameter in network.parameters() if parameter.requires_grad]

    # A learning rate of zero and a huge clipping norm leave the raw gradients on unchanged weights.
    optimizer = torch.optim.SGD(learner.trainable_parameters(), lr=0)
    grpo_step(learner, optimizer, samples, TEMPERATURE, max_grad_norm=1e9, sampler=sampler)
    plugin_gradients = [parameter.grad for parameter in learner.trainable_parameters()]
    return plugin_gradients, reference_gradients


async def relative_gradient_error(learner, *, reuse_sampling=True):
    """Return the distance between the plugin's gradient and the reference, divided by the reference's norm."""
    plugin_gradients, reference_gradients = await plugin_and_reference_gradients(learner, reuse_sampling=reuse_sampling)
    actual = torch.cat([gradient.flatten() for gradient in plugin_gradients])
    expected = torch.cat([gradient.flatten() for gradient in reference_gradients])
    return float((actual - expected).norm() / expected.norm())


def sample_groups(learner, count, length, temperature=1.0):
    """Return samples in groups of 8 that share a prompt. Their replies have different lengths, up to `length`."""
    prompts = [random.Random(index // 8).sample(range(20, 300), 50 + index // 8 % 7) for index in range(count)]
    requests = [
        CompletionRequest(prompt, length - index % 5 * (length // 6), temperature, frozenset(), random.Random(index))
        for index, prompt in enumerate(prompts)
    ]
    return sample_with_advantages(Sampler(learner), requests)


def sample_with_advantages(sampler, requests):
    """Complete the requests, and return them as samples whose advantages alternate between -0.5 and 0.5."""
    sampler.sample(requests)
    return [
        Sample(index % 2 - 0.5, tuple(each.sequence), list(range(len(each.prompt), len(each.sequence))), each.logprobs)
        for index, each in enumerate(requests)
    ]


def gradient_of(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters() if parameter.requires_grad])


def frozen_optimizer(learner):
    return torch.optim.SGD(learner.trainable_parameters(), lr=0)


def sft_gradient_of(network, samples):
    """Return the gradient of the cross-entropy loss, from a pass over each sample alone."""
    network.zero_grad()
    token_count = sum(len(sample.sampled_positions) for sample in samples)
    for sample in samples:
        (-reference_logprobs(network, sample, 1.0).sum() / token_count).backward()
    return gradient_of(network)


def sft_gradient_error(learner, samples):
    expected = sft_gradient_of(reference_network(learner).float(), samples)
    supervised_step(learner, frozen_optimizer(learner), samples, max_grad_norm=1e9)
    return float((gradient_of(learner.network) - expected).norm() / expected.norm())
