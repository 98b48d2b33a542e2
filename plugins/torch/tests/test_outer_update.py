"""Tests one update of the agent, on a toy model whose episodes are a single token."""

import pytest
import torch

import trainwright as tw
from trainwright_torch.config import OuterConfig
from trainwright_torch.learner import Learner
from trainwright_torch.logprobs import compute_logprobs
from trainwright_torch.outer_update import update_agent
from trainwright_torch.samples import Sample

PROMPT, GOOD, BAD = (5, 6, 7), 10, 11


@pytest.fixture
def learner(toy):
    learner = Learner(tw.Model(name=str(toy), dialect="compact"), OuterConfig(device="cpu"))
    learner.add_adapter(8, 32, seed=0)
    return learner


@torch.no_grad()
def logprobs(learner):
    samples = [Sample(0, (*PROMPT, token), [len(PROMPT)]) for token in (GOOD, BAD)]
    return dict(zip((GOOD, BAD), map(float, compute_logprobs(learner, samples, 1.0)), strict=True))


def update(learner, rewards, learning_rate=1e-3, **config):
    """Update on a group with one episode for each (token, reward). Return the metrics and each token's gain."""
    before = logprobs(learner)
    group = [([tw.Turn("", (), "stop", PROMPT, (token,), (before[token],))], reward) for token, reward in rewards]
    optimizer = torch.optim.AdamW(learner.trainable_parameters(), learning_rate, weight_decay=0)
    metrics = update_agent(learner, optimizer, [group], OuterConfig(**config))
    return metrics, {token: logprob - before[token] for token, logprob in logprobs(learner).items()}


@pytest.mark.parametrize("method, trained", [("grpo", 3), ("best_of_group", 1)])
def test_each_method_makes_the_better_episode_likelier(learner, method, trained):
    metrics, gain = update(learner, [(GOOD, 1.0), (BAD, 0.0), (BAD, 0.1)], method=method)
    assert gain[GOOD] > max(0, gain[BAD])
    assert (metrics["samples_trained"], metrics["update_kept"]) == (trained, 1)


@pytest.mark.parametrize("method", ["grpo", "best_of_group"])
def test_equal_rewards_teach_nothing(learner, method):
    _, gain = update(learner, [(GOOD, 0.5), (BAD, 0.5)], method=method)
    assert gain == {GOOD: 0, BAD: 0}


def test_the_entropy_bonus_favours_the_less_likely_of_two_equal_episodes(learner):
    before = logprobs(learner)
    rarer, commoner = sorted(before, key=before.get)
    metrics, gain = update(learner, [(GOOD, 0.5), (BAD, 0.5)], entropy_bonus=0.1)
    assert gain[rarer] > 0 > gain[commoner]
    assert metrics["entropy"] == pytest.approx(-(before[GOOD] + before[BAD]) / 2)


def test_an_update_that_is_too_large_is_shrunk_to_the_limit(learner):
    metrics, gain = update(learner, [(GOOD, 1.0), (BAD, 0.0)], learning_rate=0.01, max_kl=0.01)
    kl = sum(torch.tensor(change).exp() - change - 1 for change in gain.values()) / 2
    assert 0 < metrics["update_kept"] < 0.25 and gain[GOOD] > 0
    assert metrics["kl"] == pytest.approx(float(kl), abs=1e-5) and kl <= 0.01


def test_an_update_that_no_halving_can_mend_is_undone(learner):
    metrics, gain = update(learner, [(GOOD, 1.0), (BAD, 0.0)], learning_rate=1.0, max_kl=1e-12)
    assert (metrics["update_kept"], gain) == (0, {GOOD: 0, BAD: 0})
