"""Long and numerous rollouts: the arithmetic stays exact, and work and memory grow no faster than they must."""

import asyncio
import random

import loky
import pytest
import torch
import transformers

from learners import make_learner, reference_logprobs, reference_network, relative_gradient_error
from trainwright_torch import cpu, devices, gradients, memory
from trainwright_torch.blocks import arrange_in_blocks
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.grpo import supervised_step
from trainwright_torch.learner import Learner
from trainwright_torch.logprobs import compute_logprobs
from trainwright_torch.memory import PassSizes, free_bytes
from trainwright_torch.prefix_tree import PrefixTree
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import Sample


def rollouts(count, length):
    """Return a tree of groups of 8 rollouts, which share 30 tokens with all others and 70 more within the group."""
    tree = PrefixTree()
    ends = [tree.add([0] * 30 + [1 + index // 8] * 70 + [1000 + index] * length)[-1] for index in range(count)]
    return tree, ends


@pytest.mark.parametrize("seed", range(20))
def test_each_query_of_a_block_sees_exactly_its_own_path(seed):
    rng, tree = random.Random(seed), PrefixTree()
    for _ in range(rng.randint(1, 30)):
        tree.add([rng.randrange(3) for _ in range(rng.randint(1, 40))])
    nodes = rng.choice([range(rng.randrange(len(tree)), len(tree)), rng.choices(range(len(tree)), k=13)])
    keys, visible = arrange_in_blocks(tree, nodes, read_cost=rng.choice([0, 8, 32]))
    for index, node in enumerate(nodes):
        block, row = divmod(index, visible.shape[1])
        assert sorted(keys[block][visible[block, row]]) == tree.path(node)


@pytest.mark.parametrize("count, length", [(32, 100), (320, 100), (32, 1000), (320, 1000)])
def test_decoding_reads_and_compares_little_more_than_each_rollouts_own_path(count, length):
    tree, ends = rollouts(count, length)
    keys, visible = arrange_in_blocks(tree, ends, read_cost=8)
    assert keys.size < 1.5 * len(tree)
    assert visible.size < 3 * visible.sum()


@pytest.mark.parametrize("cached_tokens", [10_000, 300])
def test_replies_over_several_rounds_have_the_logprobs_of_transformers(toy, cached_tokens):
    learner = make_learner(toy)
    learner.sizes = PassSizes(
        pass_tokens=48, training_tokens=48, cached_tokens=cached_tokens, checkpointed_tokens=0, logit_rows=4
    )
    prompts = [[7], [7, 8], *([list(range(20, 90))] * 3), [*range(20, 60), 5], [9] * 33]
    requests = [
        CompletionRequest(prompt, 1 + 14 * index, 0.9, frozenset(), random.Random(index))
        for index, prompt in enumerate(prompts)
    ]
    Sampler(learner).sample(requests)
    samples = [Sample(1, tuple(r.sequence), list(range(len(r.prompt), len(r.sequence)))) for r in requests]
    network = reference_network(learner)
    for request, sample, trained in zip(requests, samples, compute_logprobs(learner, samples, 0.9), strict=True):
        expected = reference_logprobs(network, sample, 0.9)
        assert len(request.tokens) == request.max_tokens
        torch.testing.assert_close(torch.tensor(request.logprobs), expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(trained, expected, atol=2e-4, rtol=0)


async def test_a_short_reply_returns_and_its_next_turn_joins_while_a_long_reply_goes_on(toy):
    sampler = Sampler(make_learner(toy))
    long = CompletionRequest([5, 6], 200, 0.0, frozenset())
    generating = asyncio.create_task(sampler.complete(long))
    for prompt in ([7], [7, 8]):
        await sampler.complete(CompletionRequest(prompt, 2, 0.0, frozenset()))
    assert 0 < len(long.tokens) < 200
    await generating


@pytest.mark.parametrize("method", ["hidden_states", "logits"])
async def test_passes_shrink_after_running_out_of_memory_and_the_gradient_stays_right(toy, monkeypatch, method):
    learner, original, calls = make_learner(toy), getattr(Learner, method), []
    before = learner.sizes.pass_tokens

    def sometimes_failing(*arguments):
        calls.append(torch.is_grad_enabled())
        is_first_of_training = method == "hidden_states" and calls[-1] and calls.count(True) == 1
        if len(calls) in (3, 9) or is_first_of_training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(*arguments)

    monkeypatch.setattr(Learner, method, sometimes_failing)
    assert await relative_gradient_error(learner) < 1e-3
    assert learner.sizes.pass_tokens == before // (8 if method == "hidden_states" else 4)


def test_memory_that_runs_out_even_in_the_smallest_passes_is_an_error():
    sizes = PassSizes(64, 64, 64, 64, 64)
    with pytest.raises(RuntimeError, match="allocate"):
        sizes.retrying(lambda: torch.empty(2**50))
    assert sizes.pass_tokens == 16


def test_passes_are_sized_from_the_free_memory(monkeypatch):
    config = transformers.LlamaConfig(
        hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9
    )
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    monkeypatch.setattr(type(network), "device", torch.device("cuda"))

    def sizes(gigabytes):
        monkeypatch.setattr(memory, "free_bytes", lambda _: gigabytes * 10**9)
        return PassSizes.for_network(network)

    small, large = sizes(2), sizes(16)
    assert (large.pass_tokens, large.cached_tokens) == (8 * small.pass_tokens, 8 * small.cached_tokens)


@pytest.mark.parametrize("limit, is_limited", [("3000000", True), ("max", False)])
def test_a_containers_limit_bounds_the_free_memory_and_its_file_cache_does_not(folder, limit, is_limited):
    (folder / "memory.max").write_text(f"{limit}\n")
    (folder / "memory.stat").write_text("anon 1000000\nfile 1900000\n")
    assert (free_bytes(torch.device("cpu"), folder) == 2_000_000) == is_limited


@pytest.mark.parametrize(
    "has_instructions, saved_as, width, chosen",
    [(True, "bfloat16", 576, "bfloat16"), (False, "bfloat16", 576, "float32"), (True, "float32", 576, "float32")],
)
def test_a_cpu_uses_bfloat16_only_with_its_instructions_and_weights(
    monkeypatch, has_instructions, saved_as, width, chosen
):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_instructions)
    config = transformers.LlamaConfig(hidden_size=width, num_attention_heads=9, dtype=saved_as)
    assert devices.pick_dtype("auto", torch.device("cpu"), config) == getattr(torch, chosen)


@pytest.mark.parametrize("threads", [2, 4])
def test_passes_that_run_side_by_side_give_the_same_gradient_every_time(toy, monkeypatch, threads):
    learner, rng = make_learner(toy), random.Random(0)
    samples = [Sample(1, (5, *rng.sample(range(999), 30)), [10, 11, 19]) for _ in range(8)]
    shares, side_by_side = [], gradients._side_by_side
    monkeypatch.setattr(
        gradients, "_side_by_side", lambda run, parts: shares.append(len(parts)) or side_by_side(run, parts)
    )

    def gradient(thread_count):
        torch.set_num_threads(thread_count)
        supervised_step(learner, torch.optim.SGD(learner.trainable_parameters(), lr=0), samples, 1e9)
        assert torch.get_num_threads() == thread_count
        return torch.cat([parameter.grad.flatten() for parameter in learner.trainable_parameters()])

    usual = torch.get_num_threads()
    try:
        alone, shared, again = gradient(1), gradient(threads), gradient(threads)
    finally:
        torch.set_num_threads(usual)
    assert shares == [1, threads, threads]
    assert (shared - alone).norm() < 1e-4 * alone.norm()
    assert torch.equal(shared, again)


@pytest.mark.parametrize("allowed, setting, used", [(1, None, 1), (64, None, 3), (1, "3", 3)])
def test_threads_keep_to_the_affinity_and_the_quota_unless_the_user_has_chosen(monkeypatch, allowed, setting, used):
    threads = [3]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(loky, "cpu_count", lambda: allowed)
    monkeypatch.setenv("OMP_NUM_THREADS", setting) if setting else monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cpu.limit_threads()
    assert threads[-1] == used
