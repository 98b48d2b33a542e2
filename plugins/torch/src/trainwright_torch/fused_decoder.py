"""A forward pass for Llama and Qwen models that takes a third of the operations that transformers and PEFT take.

A small model spends much of its time on the overhead between operations, so fewer operations make it faster. The
decoder reads the weights of the transformers model and the PEFT adapter in place. Those libraries still define, load
and save the model.
"""

from collections.abc import Sequence
from typing import Any

import peft
import torch
from torch.nn import functional

from trainwright_torch.attention import TreeBatch, tree_attention
from trainwright_torch.fused_linear import FusedLinear, FusedLora, fuse_lora

_SUPPORTED_MODEL_TYPES = ("llama", "qwen2", "qwen3")

_LINEAR_GROUPS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
"""The linear layers of one decoder layer. The layers of a group share an input, and become one `FusedLinear`."""
_QKV, _ATTENTION_OUTPUT, _GATE_AND_UP, _DOWN = range(len(_LINEAR_GROUPS))


def can_fuse(network: Any) -> bool:
    """Return whether `FusedDecoder` implements the architecture of this transformers model."""
    config = network.config
    if config.model_type not in _SUPPORTED_MODEL_TYPES or getattr(config, "use_sliding_window", False):
        return False
    return bool(config.hidden_act == "silu")


class FusedDecoder:
    """Runs a transformers model's decoder layers on a prefix tree, with fused linear layers and fused LoRA.

    Create it before any adapter is added to `network`, because PEFT replaces the linear layers that it reads.
    """

    def __init__(self, network: Any) -> None:
        self._base_model = network.base_model
        self._query_heads: int = network.config.num_attention_heads
        self._key_value_heads: int = network.config.num_key_value_heads
        self._norm_epsilon: float = network.config.rms_norm_eps
        self._linears = [FusedLinear(group) for group in self._linear_groups()]
        self.lm_head = FusedLinear([network.get_output_embeddings()])
        self._lora_groups: list[list[Any]] = []
        """PEFT's layers for each entry of `_linears`. The list is empty while there is no adapter."""

    def use_adapter(self, adapter: Any) -> bool:
        """Switch to a PEFT model's adapter, or to no adapter if `adapter` is None.

        Returns whether the decoder can run the adapter. It can run only standard LoRA that covers every linear layer
        of the decoder and nothing else.
        """
        if adapter is None:
            self._lora_groups = []
            return True
        self._lora_groups = self._linear_groups()
        layers = [layer for group in self._lora_groups for layer in group]
        if not all(type(layer) is peft.tuners.lora.Linear and not layer.lora_variant for layer in layers):
            return False
        # Each layer has an A and a B matrix. Any further tensor is something that this decoder would ignore.
        adapter_tensors = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
        return len(adapter_tensors) == 2 * len(layers)

    def hidden_states(self, tokens: torch.Tensor, positions: torch.Tensor, batch: TreeBatch) -> torch.Tensor:
        """Return the final, normalized hidden states of the batch's nodes, with the shape (nodes, hidden size)."""
        hidden: torch.Tensor = self._base_model.embed_tokens(tokens)
        cos, signed_sin = self._rotary_tables(hidden, positions)
        loras = self._loras_for(batch)

        def linear(index: int, inputs: torch.Tensor) -> torch.Tensor:
            saved_output = batch.frozen_outputs(index) if batch.frozen_outputs else None
            output = self._linears[index](inputs, saved_output)
            if batch.cache is not None:
                batch.cache.write_frozen_output(index, batch.start, output)
            if not loras:
                return output
            return torch.addmm(output, inputs @ loras[index].down, loras[index].up)

        for layer_index, layer in enumerate(self._base_model.layers):
            offset = layer_index * len(_LINEAR_GROUPS)
            qkv = linear(offset + _QKV, self._rms_norm(hidden, layer.input_layernorm))
            attended = self._attention(layer_index, layer.self_attn, qkv, cos, signed_sin, batch)
            hidden = hidden + linear(offset + _ATTENTION_OUTPUT, attended)

            gate_and_up = linear(offset + _GATE_AND_UP, self._rms_norm(hidden, layer.post_attention_layernorm))
            gate, up = gate_and_up.chunk(2, -1)
            hidden = hidden + linear(offset + _DOWN, functional.silu(gate) * up)
        return self._rms_norm(hidden, self._base_model.norm)

    def _rotary_tables(self, hidden: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return RoPE's cosines and signed sines, each with the shape (nodes, 1, head_dim).

        RoPE is `x * cos + rotate_half(x) * sin`, where `rotate_half` swaps the halves of x and negates the new first
        half. Moving that sign into the sines, once per pass, leaves each layer with only a `roll`.
        """
        cos, sin = (table[0, :, None] for table in self._base_model.rotary_emb(hidden, positions[None]))
        half = sin.shape[-1] // 2
        return cos, torch.cat([-sin[..., :half], sin[..., half:]], -1)

    def _attention(
        self,
        layer_index: int,
        module: Any,
        qkv: torch.Tensor,
        cos: torch.Tensor,
        signed_sin: torch.Tensor,
        batch: TreeBatch,
    ) -> torch.Tensor:
        """Apply RoPE and attention to the fused projection's output. `module` is transformers' attention layer."""
        query_and_key_heads = (self._query_heads, self._key_value_heads)
        heads = qkv.view(len(qkv), -1, module.head_dim)
        # Queries and keys stay in one tensor, so that RoPE rotates both at once.
        query_and_key, value = heads.split([sum(query_and_key_heads), self._key_value_heads], 1)
        if hasattr(module, "q_norm"):  # Qwen3 normalizes each query head and key head.
            query, key = query_and_key.split(query_and_key_heads, 1)
            query_and_key = torch.cat([self._rms_norm(query, module.q_norm), self._rms_norm(key, module.k_norm)], 1)
        rotated = torch.addcmul(query_and_key * cos, query_and_key.roll(module.head_dim // 2, -1), signed_sin)
        query, key = rotated.split(query_and_key_heads, 1)
        return tree_attention(layer_index, query, key, value, batch, module.scaling).flatten(1)

    def _rms_norm(self, inputs: torch.Tensor, module: Any) -> torch.Tensor:
        return functional.rms_norm(inputs, module.weight.shape, module.weight, self._norm_epsilon)

    def _loras_for(self, batch: TreeBatch) -> Sequence[FusedLora]:
        """Return the fused LoRA matrices. Sampling builds them once per cache, and training once per pass."""
        if batch.cache is None:
            return self._fuse_loras()
        if batch.cache.fused_loras is None:
            batch.cache.fused_loras = self._fuse_loras()
        return batch.cache.fused_loras

    def _fuse_loras(self) -> list[FusedLora]:
        return [fuse_lora(group, self.lm_head.weight.dtype) for group in self._lora_groups]

    def _linear_groups(self) -> list[list[Any]]:
        """Return the modules of every group in every layer. While there is an adapter, these are PEFT's wrappers."""
        groups = []
        for layer in self._base_model.layers:
            for names in _LINEAR_GROUPS:
                groups.append([layer.get_submodule(name) for name in names])
        return groups
