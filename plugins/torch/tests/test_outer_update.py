"""Tests one update of the agent, on a toy model whose episodes are a single token."""

import pytest
import torch

import trainwright as tw
from trainwright_torch.config import OuterConfig
from trainwright_torch.learner import Learner
from trainwright_torch.logprobs import compute_logprobs
from trainwright_torch.outer_update import RewardedEpisode, update_agent
from trainwright_torch.samples import Sample

PROMPT, GOOD, BAD = (5, 6, 7), 10, 11


def new_learner(toy):
    learner = Learner(tw.Model(name=str(toy), dialect="compact"), OuterConfig(device="cpu"))
    learner.add_adapter(8, 32, seed=0)
    return learner


@pytest.fixture
def learner(toy):
    return new_learner(toy)


@torch.no_grad()
def logprobs(learner):
    samples = [Sample(0, (*PROMPT, token), [len(PROMPT)]) for token in (GOOD, BAD)]
    return dict(zip((GOOD, BAD), map(float, compute_logprobs(learner, samples, 1.0)), strict=True))


def update(learner, rewards, learning_rate=1e-3, has_valid_job=True, **config):
    """Update on a group with one episode for each (token, reward). Return the metrics and each token's gain."""
    before = logprobs(learner)
    group = [
        RewardedEpisode([tw.Turn("", (), "stop", PROMPT, (token,), (before[token],))], reward, has_valid_job)
        for token, reward in rewards
    ]
    optimizer = torch.optim.AdamW(learner.trainable_parameters(), learning_rate, weight_decay=0)
    metrics = update_agent(learner, optimizer, [group], OuterConfig(**config))
    assert optimizer.param_groups[0]["lr"] == learning_rate
    return metrics, {token: logprob - before[token] for token, logprob in logprobs(learner).items()}


@pytest.mark.parametrize("method, trained", [("grpo", 3), ("best_of_group", 1)])
def test_each_method_makes_the_better_episode_likelier(learner, method, trained):
    metrics, gain = update(learner, [(GOOD, 1.0), (BAD, 0.0), (BAD, 0.1)], method=method)
    assert gain[GOOD] > max(0, gain[BAD])
    assert (metrics["samples_trained"], metrics["update_kept"]) == (trained, 1)


def test_equal_rewards_teach_grpo_nothing(learner):
    _, gain = update(learner, [(GOOD, 0.5), (BAD, 0.5)])
    assert gain == {GOOD: 0, BAD: 0}


def test_a_group_that_agrees_on_a_valid_job_is_imitated_once(learner):
    metrics, gain = update(learner, [(GOOD, 0.5), (GOOD, 0.5)], method="best_of_group")
    assert metrics["samples_trained"] == 1 and gain[GOOD] > 0


def test_a_group_without_a_valid_job_is_not_imitated(learner):
    _, gain = update(learner, [(GOOD, 0.1), (BAD, 0.0)], has_valid_job=False, method="best_of_group")
    assert gain == {GOOD: 0, BAD: 0}


@pytest.fixture
def all_surprise_is_rewarded(monkeypatch):
    """The toy model finds every token more surprising than the limit."""
    monkeypatch.setattr("trainwright_torch.outer_update._MOST_REWARDED_SURPRISE", 100.0)


def test_the_entropy_bonus_favours_the_less_likely_of_two_equal_episodes(learner, all_surprise_is_rewarded):
    before = logprobs(learner)
    rarer, commoner = sorted(before, key=before.get)
    metrics, gain = update(learner, [(GOOD, 0.5), (BAD, 0.5)], entropy_bonus=0.1)
    assert gain[rarer] > 0 > gain[commoner]
    assert metrics["entropy"] == pytest.approx(-(before[GOOD] + before[BAD]) / 2)


def test_an_episode_without_a_valid_job_earns_no_entropy_bonus(learner, all_surprise_is_rewarded):
    _, gain = update(learner, [(GOOD, 0.5), (BAD, 0.5)], has_valid_job=False, entropy_bonus=0.1)
    assert gain == {GOOD: 0, BAD: 0}


def test_no_surprise_outweighs_a_much_better_job(learner):
    group = [
        RewardedEpisode([tw.Turn("", (), "stop", PROMPT, (GOOD,), (-1.0,))], 1.0, has_valid_job=True),
        RewardedEpisode([tw.Turn("", (), "stop", PROMPT, (BAD,), (-100.0,))], 0.0, has_valid_job=True),
    ]
    before = logprobs(learner)
    optimizer = torch.optim.AdamW(learner.trainable_parameters(), 1e-3, weight_decay=0)
    update_agent(learner, optimizer, [group], OuterConfig(method="best_of_group", entropy_bonus=0.05, max_kl=0))
    after = logprobs(learner)
    assert after[GOOD] - before[GOOD] > max(0, after[BAD] - before[BAD])


@pytest.mark.parametrize("method", ["grpo", "best_of_group"])
def test_more_updates_learn_more_from_the_same_episodes(toy, method):
    gains = []
    for updates in (1, 5):
        learner = new_learner(toy)
        metrics, gain = update(learner, [(GOOD, 1.0), (BAD, 0.0)], 1e-4, method=method, updates_per_step=updates)
        assert metrics.get("logprob_gap", 0) < 1e-4
        gains.append(gain[GOOD])
    assert gains[1] > 2 * gains[0] > 0


def test_an_update_that_is_too_large_is_shrunk_to_the_limit(learner):
    metrics, gain = update(learner, [(GOOD, 1.0), (BAD, 0.0)], learning_rate=0.01, max_kl=0.01)
    kl = sum(torch.tensor(change).exp() - change - 1 for change in gain.values()) / 2
    assert 0 < metrics["update_kept"] < 0.25 and gain[GOOD] > 0
    assert metrics["kl"] == pytest.approx(float(kl), abs=1e-5) and kl <= 0.01


def test_only_an_agent_that_chooses_hyperparameters_can_keep_to_the_grid():
    with pytest.raises(ValueError, match='needs interface = "hyperparameters"'):
        OuterConfig(keep_to_grid=True)


def test_an_update_that_no_halving_can_mend_is_undone(learner):
    metrics, gain = update(learner, [(GOOD, 1.0), (BAD, 0.0)], learning_rate=1.0, max_kl=1e-12)
    assert (metrics["update_kept"], gain) == (0, {GOOD: 0, BAD: 0})
