"""A forward pass for Llama and Qwen models that takes a third of the operations that transformers and PEFT take.

A small model spends much of its time on the overhead between operations, so fewer operations make it faster. The
decoder reads the weights of the transformers model and the PEFT adapter in place. Those libraries still define, load
and save the model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import peft
import torch

from trainwright_torch.attention import Attention
from trainwright_torch.fused_linear import FusedLinear, FusedLora, fuse_lora
from trainwright_torch.fused_ops import lora_linear, rms_norm, swiglu

_SUPPORTED_MODEL_TYPES = ("llama", "qwen2", "qwen3")

_LINEAR_GROUPS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
"""The linear layers of one decoder layer. The layers of a group share an input, and become one `FusedLinear`."""
_QKV, _ATTENTION_OUTPUT, _GATE_AND_UP, _DOWN = range(len(_LINEAR_GROUPS))

SaveHiddenStates = Callable[[int, torch.Tensor], object]
"""Takes the number of decoder layers that have run, and the hidden states after them."""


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
        self.layer_count = len(self._base_model.layers)
        self.hidden_size: int = network.config.hidden_size
        self._query_heads: int = network.config.num_attention_heads
        self._key_value_heads: int = network.config.num_key_value_heads
        self._norm_epsilon: float = network.config.rms_norm_eps
        self._linears = [[FusedLinear(group) for group in groups] for groups in self._linear_groups()]
        self.lm_head = FusedLinear([network.get_output_embeddings()])
        self._lora_groups: list[list[list[Any]]] = []
        """PEFT's layers for each entry of `_linears`. The list is empty while there is no adapter."""

    def use_adapter(self, adapter: Any) -> bool:
        """Switch to a PEFT model's adapter, or to no adapter if `adapter` is None.

        Returns whether the decoder can run the adapter. It can run only standard LoRA that covers every linear layer
        of the decoder and nothing else, with the same rank and scaling throughout.
        """
        if adapter is None:
            self._lora_groups = []
            return True
        self._lora_groups = self._linear_groups()
        layers = [layer for groups in self._lora_groups for group in groups for layer in group]
        if not all(type(layer) is peft.tuners.lora.Linear and not layer.lora_variant for layer in layers):
            return False
        if len({(layer.r["default"], layer.scaling["default"]) for layer in layers}) > 1:
            return False
        # Each layer has an A and a B matrix. Any further tensor is something that this decoder would ignore.
        adapter_tensors = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
        return len(adapter_tensors) == 2 * len(layers)

    def fuse_loras(self, dtype: torch.dtype) -> list[FusedLora]:
        """Return the adapter's matrices for `hidden_states`. They can be reused until the adapter changes.

        Each entry stacks one kind of group from all decoder layers, so that a few operations serve the whole adapter.
        """
        return [fuse_lora(groups, dtype) for groups in self._lora_groups]

    def hidden_states(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
        loras: Sequence[FusedLora],
        save: SaveHiddenStates | None = None,
    ) -> torch.Tensor:
        """Return the final, normalized hidden states of the tokens, with the shape (tokens, hidden size)."""
        unstacked = [lora.unstack() for lora in loras]
        rotary = self.rotary_tables(positions)
        # In bfloat16, this running sum would round the layers' small contributions away.
        hidden = self._base_model.embed_tokens(tokens).float()
        for index in range(self.layer_count):
            if save:
                save(index, hidden)
            hidden = self.run_layer(index, hidden, rotary, attention, [by_layer[index] for by_layer in unstacked])
        if save:
            save(self.layer_count, hidden)
        return self.normalize(hidden)

    def run_layer(
        self,
        index: int,
        hidden: torch.Tensor,
        rotary: tuple[torch.Tensor, torch.Tensor],
        attention: Attention,
        loras: Sequence[FusedLora],
        *,
        only_for_gradient: bool = False,
    ) -> torch.Tensor:
        """Run one decoder layer with its own LoRA matrices. `only_for_gradient` is as for `lora_linear`."""
        layer = self._base_model.layers[index]

        def linear(kind: int, inputs: torch.Tensor) -> torch.Tensor:
            lora = loras[kind] if loras else None
            skips_product = only_for_gradient and kind == _DOWN  # No gradient depends on the last product's values.
            return lora_linear(inputs, self._linears[kind][index], lora, only_for_gradient=skips_product)

        qkv = linear(_QKV, self._rms_norm(hidden, layer.input_layernorm))
        query, keys_and_values = self._rotate(layer.self_attn, qkv, *rotary)
        attended = attention(index, query, keys_and_values, layer.self_attn.scaling)
        hidden = hidden + linear(_ATTENTION_OUTPUT, attended.flatten(1))

        gate_and_up = linear(_GATE_AND_UP, self._rms_norm(hidden, layer.post_attention_layernorm))
        return hidden + linear(_DOWN, swiglu(gate_and_up))

    def normalize(self, hidden: torch.Tensor) -> torch.Tensor:
        """Apply the norm that follows the last decoder layer."""
        return self._rms_norm(hidden, self._base_model.norm)

    def rotary_tables(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return RoPE's cosines and signed sines, each with the shape (tokens, all heads, head_dim).

        RoPE is `x * cos + rotate_half(x) * sin`, where `rotate_half` swaps the halves of x and negates the new first
        half. Moving that sign into the sines leaves each layer with only a `roll`. The value heads get an angle of
        zero, so that a layer can rotate all its heads at once.
        """
        heads = self._query_heads + 2 * self._key_value_heads
        tables = self._base_model.rotary_emb(self.lm_head.weight, positions[None])  # The weight gives only their type.
        cos, sin = (table[0, :, None].repeat(1, heads, 1) for table in tables)
        sin[..., : sin.shape[-1] // 2] *= -1
        cos[:, -self._key_value_heads :] = 1
        sin[:, -self._key_value_heads :] = 0
        return cos, sin

    def _rotate(
        self, module: Any, qkv: torch.Tensor, cos: torch.Tensor, signed_sin: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """Apply RoPE, and return the queries and then the keys and values. `module` is transformers' attention."""
        heads = qkv.view(cos.shape)
        if hasattr(module, "q_norm"):  # Qwen3 normalizes each query head and key head.
            query, key, value = heads.split([self._query_heads, self._key_value_heads, self._key_value_heads], 1)
            heads = torch.cat([self._rms_norm(query, module.q_norm), self._rms_norm(key, module.k_norm), value], 1)
        rotated = torch.addcmul(heads * cos, heads.roll(module.head_dim // 2, -1), signed_sin)
        return rotated.split_with_sizes([self._query_heads, 2 * self._key_value_heads], 1)

    def _rms_norm(self, inputs: torch.Tensor, module: Any) -> torch.Tensor:
        return rms_norm(inputs, module.weight, self._norm_epsilon)

    def _linear_groups(self) -> list[list[list[Any]]]:
        """Return the modules, by kind of group and then by decoder layer. With an adapter, they are PEFT's wrappers."""
        layers = self._base_model.layers
        return [[[layer.get_submodule(name) for name in names] for layer in layers] for names in _LINEAR_GROUPS]
