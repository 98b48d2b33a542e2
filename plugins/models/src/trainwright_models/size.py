"""Estimates a model's size from its config alone, so that a machine can be chosen before anything is downloaded."""

import functools
import json
from dataclasses import dataclass

from trainwright import Model
from trainwright_models.files import network_folder


@dataclass(frozen=True)
class ModelSize:
    """Counts for a decoder with gated MLPs. They are 0 if the config does not have the usual keys."""

    parameters: int = 0
    lora_parameters_per_rank: int = 0
    """The parameters that an adapter of every linear layer has, for each unit of its rank."""
    activations_per_token: int = 0
    """The values that a training pass keeps for each token, if it recomputes nothing."""


@functools.lru_cache(maxsize=32)
def model_size(model: Model) -> ModelSize:
    """Return the size of a model. Raises InfrastructureFault if its config cannot be downloaded."""
    written = json.loads((network_folder(model) / "config.json").read_bytes())
    config = written.get("text_config") or written
    counts = [config.get(key) for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")]
    mlp = config.get("intermediate_size")
    if not isinstance(mlp, int) or not all(isinstance(count, int) for count in counts):
        return ModelSize()
    width, layers, heads, vocabulary = counts
    head_dim = config.get("head_dim") or width // heads
    queries, keys = heads * head_dim, (config.get("num_key_value_heads") or heads) * head_dim
    experts = config.get("num_experts") or config.get("num_local_experts") or 1
    mlp_parameters = 3 * width * experts * (config.get("moe_intermediate_size") or mlp)
    embeddings = vocabulary * width * (1 if written.get("tie_word_embeddings", True) else 2)
    return ModelSize(
        parameters=embeddings + layers * (2 * width * (queries + keys) + mlp_parameters),
        lora_parameters_per_rank=layers * (7 * width + 2 * (queries + keys) + 3 * mlp),
        activations_per_token=layers * (5 * width + 4 * (queries + keys) + 3 * mlp),
    )
