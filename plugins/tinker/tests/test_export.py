"""An exported Qwen3.5 agent changes the model under PEFT exactly as the adapter on Tinker does."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from tinker_cookbook import weights

from toy_models import SMOL
from trainwright.outer import model_card
from trainwright_tinker import TinkerConfig, export

RANK, ALPHA, WIDTH = 2, 6, 32
TEXT = {"vocab_size": 64, "hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
TEXT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": WIDTH}


def put_on_tinker(monkeypatch, folder, outputs_by_layer, width):
    """Make Tinker's download give a random adapter of these layers, and return each layer's change of weights."""
    pairs = {name: (torch.randn(RANK, width), torch.randn(size, RANK)) for name, size in outputs_by_layer.items()}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA}))
    tensors = {
        f"base_model.model.model.{name}.lora_{half}.weight": matrix
        for name, pair in pairs.items()
        for half, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    monkeypatch.setattr(weights, "download", lambda output_dir, **_: str(shutil.copytree(folder, output_dir)))
    return {name: ALPHA / RANK * up @ down for name, (down, up) in pairs.items()}


@pytest.mark.parametrize("is_tied", [False, True])
def test_split_projections_are_joined_and_the_output_layer_is_kept(folder, monkeypatch, is_tied):
    config = transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config=TEXT | {"tie_word_embeddings": is_tied},
        vision_config=VISION,
        tie_word_embeddings=is_tied,
    )
    network = transformers.AutoModelForImageTextToText.from_config(config)
    network.save_pretrained(folder / "base")
    parts = {f"layers.0.linear_attn.in_proj_{part}": size for part, size in zip("qkv", (16, 16, 32), strict=True)}
    changes = put_on_tinker(monkeypatch, folder / "tinker", parts | {"unembed_tokens": 64}, WIDTH)
    export.download_as_peft(TinkerConfig(model=str(folder / "base")), "tinker://run/weights/1", folder / "agent")

    peft.PeftModel.from_pretrained(network, folder / "agent")
    joined = network.model.language_model.layers[0].linear_attn.in_proj_qkv
    torch.testing.assert_close(joined.get_delta_weight("default"), torch.cat([changes[name] for name in parts]))
    torch.testing.assert_close(network.lm_head.get_delta_weight("default"), changes["unembed_tokens"])


@pytest.mark.parametrize(
    "adapter, command",
    [
        ({"r": 8, "rank_pattern": {"in_proj_qkv": 24}}, "agent=. --max-lora-rank 32"),
        ({"r": 8, "target_modules": ["lm_head"]}, "vllm serve ./merged"),
    ],
)
def test_the_model_card_serves_the_adapter_in_a_way_that_vllm_accepts(folder, adapter, command):
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
    assert command in "\n".join(model_card._commands("Qwen/Qwen3.6-35B-A3B", TinkerConfig().profile(), folder))


def test_the_base_models_weights_are_not_downloaded(folder, monkeypatch):
    def download_only_small_files(*arguments, allow_patterns, **options):
        assert "*.safetensors" not in allow_patterns
        return snapshot_download(*arguments, allow_patterns=allow_patterns, **options)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_only_small_files)
    put_on_tinker(monkeypatch, folder / "tinker", {"layers.0.self_attn.q_proj": 576}, 576)
    export.download_as_peft(TinkerConfig(model=SMOL), "tinker://run/weights/1", folder / "agent")
    adapter = json.loads((folder / "agent/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["target_modules"]) == (SMOL, ["q_proj"])
