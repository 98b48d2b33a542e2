"""Both kinds of attention for decoding equal plain attention over each sequence, and each runs where it suits."""

import random

import pytest
import torch

from learners import make_learner
from trainwright_torch.attention import DecodeAttention, DecodeStep
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.devices import has_fbgemm
from trainwright_torch.kv_cache import KVCache
from trainwright_torch.paged_attention import PAGE_SIZE, PagedAttention
from trainwright_torch.prefix_tree import ROOT, PrefixTree
from trainwright_torch.sampler import Sampler

KEY_HEADS, HEAD_DIM, SCALE = 2, 16, 0.25
QUERY_HEADS_OF_LAYER = (6, 2)
LENGTHS = (0, 1, PAGE_SIZE - 1, PAGE_SIZE, PAGE_SIZE + 1, 2 * PAGE_SIZE, 75)


def plain_attention(query, keys_and_values):
    keys, values = (half.repeat_interleave(len(query) // KEY_HEADS, 1) for half in keys_and_values.float().chunk(2, 1))
    weights = (torch.einsum("hd,khd->hk", query.float(), keys) * SCALE).softmax(-1)
    return torch.einsum("hk,khd->hd", weights, values)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("is_paged", [False, True])
def test_rows_that_share_diverge_and_finish_get_plain_attention_over_their_own_paths(is_paged, dtype, tolerance, seed):
    rng, tree, steps = random.Random(seed), PrefixTree(), 40
    torch.manual_seed(seed)
    common = [rng.randrange(9) for _ in range(max(LENGTHS))]
    prompts = [common[: rng.choice(LENGTHS)] + [9] * rng.choice((0, 0, 3)) for _ in range(9)] if seed else [[], []]
    last_nodes = [tree.add(prompt)[-1] if prompt else ROOT for prompt in prompts]
    entries = torch.randn(len(QUERY_HEADS_OF_LAYER), len(tree) + len(prompts) * steps, 2 * KEY_HEADS, HEAD_DIM).to(
        dtype
    )
    cache = KVCache(len(entries))
    cache.reserve(entries.shape[1])
    for layer, of_layer in enumerate(entries):
        # Memory that has not been written may hold anything, and a masked NaN would still spoil a sum.
        cache.write(layer, torch.arange(len(of_layer)), torch.full_like(of_layer, torch.nan))
        cache.write(layer, torch.arange(len(tree)), of_layer[: len(tree)])
    arguments = (tree, last_nodes, steps, cache)
    attention = PagedAttention(*arguments) if is_paged else DecodeAttention(*arguments, torch.device("cpu"))

    node_of_row = dict(enumerate(last_nodes))
    for _ in range(steps):
        unfinished = [row for row in node_of_row if row == 1 or rng.random() > 0.03]
        node_of_row = {row: tree.add_child(node_of_row[row], int(rng.random() < 0.1)) for row in unfinished}
        step = DecodeStep(node_of_row)
        attention.begin_step(step)
        nodes = step.nodes
        for layer, heads in enumerate(QUERY_HEADS_OF_LAYER):
            queries = (4 * torch.randn(len(nodes), heads, HEAD_DIM)).to(dtype)
            paths = [entries[layer, tree.path(node)] for node in nodes]
            expected = torch.stack([plain_attention(query, path) for query, path in zip(queries, paths, strict=True)])
            actual = attention(layer, queries, entries[layer, nodes], SCALE)
            torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.skipif(not has_fbgemm(), reason="pages are used only with FBGEMM")
@pytest.mark.parametrize(
    "shared_tokens, own_tokens, cached_tokens, expected",
    [(5, 60, 10_000, PagedAttention), (200, 2, 10_000, DecodeAttention), (0, 2, 100, DecodeAttention)],
    ids=["little is shared", "most is shared", "the pages would not fit"],
)
def test_pages_are_used_only_where_little_is_shared_and_they_fit(
    toy, monkeypatch, shared_tokens, own_tokens, cached_tokens, expected
):
    learner, used = make_learner(toy), set()
    learner.sizes.cached_tokens = cached_tokens
    for kind in (PagedAttention, DecodeAttention):

        def record(attention, step, begin_step=kind.begin_step):
            used.add(type(attention))
            begin_step(attention, step)

        monkeypatch.setattr(kind, "begin_step", record)
    prompts = [[5] * shared_tokens + [20 + index] * own_tokens for index in range(16)]
    Sampler(learner).sample([CompletionRequest(prompt, 3, 0.0, frozenset()) for prompt in prompts])
    assert used == {expected}
