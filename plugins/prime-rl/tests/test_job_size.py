"""A job is given only GPUs that are large enough for it."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import trainwright as tw
from random_models import QWEN3_600M
from stand_ins import SUBMIT, Script, edit
from trainwright_local import LocalProvider
from trainwright_local.devices import Slot
from trainwright_models import model_size

QWEN3_1700M = QWEN3_600M | {"hidden_size": 2048, "intermediate_size": 6144, "tie_word_embeddings": True}


def test_the_count_from_a_config_is_that_of_the_model(folder):
    config = transformers.Qwen3Config(**QWEN3_1700M)
    config.save_pretrained(folder)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    size = model_size(tw.Model(name=str(folder), dialect="compact"))
    layers = [layer for layer in network.model.modules() if isinstance(layer, torch.nn.Linear)]
    assert size.parameters == pytest.approx(network.num_parameters(), rel=1e-3)
    assert size.lora_parameters_per_rank == sum(layer.in_features + layer.out_features for layer in layers)


async def test_training_every_weight_of_a_large_model_is_not_tried_on_a_small_gpu(lab, monkeypatch):
    Path("weak/config.json").write_text(json.dumps(QWEN3_1700M | {"skill": 20}))
    slots = [Slot(name, name, 24) for name in ("GPU-a", "GPU-b")]
    monkeypatch.setattr(LocalProvider, "_slots", slots)
    every_weight = edit("[rubric]", '[prime_rl.trainer.model]\nlora = "None"\n[rubric]')
    episode = await lab.episode(Script(every_weight, SUBMIT), "inner.type=prime-rl")
    assert (episode.status, episode.reward) == ("infra_failed", None)
    assert "needs 2 GPUs with 31 GB" in episode.error
