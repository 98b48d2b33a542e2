"""The torch plugin's model, and plain transformers and PEFT to hold it to."""

import asyncio
import copy

import torch

import trainwright as tw
from trainwright_torch.config import Runtime
from trainwright_torch.grpo import group_samples, grpo_step
from trainwright_torch.learner import Learner
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler

CPU = Runtime(device="cpu")


def learner_of(name, runtime=CPU):
    learner = Learner(tw.Model(name=name, dialect="compact"), runtime)
    learner.add_adapter(4, 8, seed=0)
    for parameter in learner.parameters():  # A new adapter is the identity, which would hide a path that ignores it.
        parameter.data.normal_(std=0.02)
    return learner


def plain(learner):
    network = copy.deepcopy(learner.network)
    network.set_attn_implementation("eager")
    return network


def plain_logprobs(network, sample, temperature):
    scores = torch.log_softmax(
        network(torch.tensor([sample.tokens], device=network.device)).logits[0] / temperature, -1
    )
    return torch.stack([scores[position - 1, sample.tokens[position]] for position in sample.own])


async def talk(learner, count=4, temperature=0.8, tools=(), sampler=None):
    """Conversations of three turns, which share their start and then part."""
    sampler = sampler or Sampler(learner)

    async def one(seed):
        policy = SampledPolicy(sampler, temperature=temperature, max_tokens=3 + seed % 3, context=512, seed=seed)
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Count to {seed % 2}."}]
        for number in range(3):
            turn = await policy.act(messages, tools)
            messages += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": f"Result {number}"}]
        return policy.transcript.turns

    return await asyncio.gather(*map(one, range(count)))


async def both_gradients(learner, *, reuse):
    """Of one GRPO step: the plugin's, and that of a plain loss on each sequence alone, in float32."""
    sampler = Sampler(learner, for_training=reuse)
    episodes = await talk(learner, sampler=sampler)
    samples = group_samples(list(zip([*episodes, episodes[0]], [1.0, 0.0, 0.5, 0.2, 1.0], strict=True)))
    assert [samples[0].tokens[i] for i in samples[0].own] == [t for turn in episodes[0] for t in turn.sampled_ids]

    network = plain(learner).float()
    loss = -sum(sample.advantage * plain_logprobs(network, sample, 0.8).sum() for sample in samples)
    (loss / sum(len(sample.own) for sample in samples)).backward()
    grpo_step(learner, torch.optim.SGD(learner.parameters(), lr=0), samples, 0.8, 1e9, sampler)
    return [p.grad for p in learner.parameters()], [p.grad for p in network.parameters() if p.requires_grad]


async def gradient_error(learner):
    """The distance between those two, as a share of the plain gradient's length."""
    found, expected = (torch.cat([g.flatten() for g in side]) for side in await both_gradients(learner, reuse=True))
    return float((found - expected).norm() / expected.norm())
