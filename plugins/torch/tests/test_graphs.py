"""Replayed decoding steps and training passes give the results of transformers. These tests need no GPU."""

import pytest
import torch

from learners import make_learner, reference_logprobs, reference_network, sample_groups, sft_gradient_error
from pretend_graphs import PretendRecorder
from toy_models import make_toy
from trainwright_torch import learner as learner_module
from trainwright_torch.cuda_graphs import can_record


@pytest.fixture(params=["llama", "qwen3"])
def learner(request, tmp_path, monkeypatch):
    monkeypatch.setattr(learner_module, "can_record", lambda network: True)
    monkeypatch.setattr(learner_module, "GraphRecorder", PretendRecorder)
    return make_learner(make_toy(tmp_path / "toy", request.param))


@pytest.mark.parametrize("temperature", [0.0, 1.0], ids=["rows stay identical", "rows diverge"])
def test_replayed_steps_have_the_logprobs_of_transformers(learner, temperature):
    samples, reference = sample_groups(learner, 11, 40, temperature), reference_network(learner)
    assert learner.graph_recorder.replays > 30
    for sample in samples:
        expected = reference_logprobs(reference, sample, 1.0).detach()
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-4, rtol=0)


def test_replayed_passes_have_the_gradient_of_transformers_as_the_adapter_changes(learner):
    for count in [2, 9, 3, 10] * 2:
        samples, replays = sample_groups(learner, count, 12), learner.graph_recorder.replays
        assert sft_gradient_error(learner, samples) < 1e-3
        for parameter in learner.trainable_parameters():
            parameter.data.normal_(std=0.02)
    assert learner.graph_recorder.replays == replays + 2


def test_a_new_adapter_does_not_replay_the_passes_of_the_old_one(learner):
    for rank in (8, 2):
        learner.drop_adapter()
        learner.add_adapter(rank, alpha=8, seed=0)
        for _ in range(3):
            assert sft_gradient_error(learner, sample_groups(learner, 2, 6)) < 1e-3


def test_rope_that_chooses_its_frequencies_in_python_is_not_recorded(toy, monkeypatch):
    network = make_learner(toy).network
    monkeypatch.setattr(type(network), "device", torch.device("cuda"))
    assert can_record(network)
    network.config.rope_parameters["rope_type"] = "dynamic"
    assert not can_record(network)
