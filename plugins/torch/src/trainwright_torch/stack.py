"""The layers of a Llama or a Qwen in a third of the operations that transformers and PEFT take for them.

A small model spends much of its time between operations. This reads their weights in place, so they still load,
save and define the model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import peft
import torch
from torch.nn import functional

from trainwright_torch.attention import Span, attend
from trainwright_torch.projection import Lora, Projection, joined_lora

_MODEL_TYPES = ("llama", "qwen2", "qwen3")
_PARTS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
_LORA = "lora"

Project = Callable[[int, torch.Tensor], torch.Tensor]


def fits(network: Any) -> bool:
    config = network.config
    plain = config.model_type in _MODEL_TYPES and not getattr(config, "use_sliding_window", False)
    return bool(plain and config.hidden_act == "silu")


class Stack:
    """Make it before any adapter is added to the network."""

    def __init__(self, network: Any) -> None:
        self._body, config = network.base_model, network.config
        self._heads, self._epsilon = (config.num_attention_heads, config.num_key_value_heads), config.rms_norm_eps
        self._projections = [Projection(linears) for linears in self._linears()]
        self.head = Projection([network.get_output_embeddings()])
        self._adapted: list[list[Any]] = []

    def follow(self, adapter: Any) -> bool:
        """Take on a PEFT model's LoRA, or none. False unless it is plain LoRA on just the linear layers."""
        self._adapted = list(self._linears()) if adapter else []
        layers = [layer for part in self._adapted for layer in part]
        if not all(type(layer) is peft.tuners.lora.Linear and not layer.lora_variant for layer in layers):
            return False
        return not adapter or len(peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)) == 2 * len(
            layers
        )

    def hidden(self, tokens: torch.Tensor, positions: torch.Tensor, span: Span) -> torch.Tensor:
        rows: torch.Tensor = self._body.embed_tokens(tokens)
        cos, sin = (part[0, :, None] for part in self._body.rotary_emb(rows, positions[None]))
        half = sin.shape[-1] // 2
        rotation = cos, torch.cat([-sin[..., :half], sin[..., half:]], -1)
        lora = span.memory.once(_LORA, self._lora) if span.memory else self._lora()

        def project(number: int, given: torch.Tensor) -> torch.Tensor:
            product = self._projections[number](given, span.known(number) if span.known else None)
            if span.memory:
                span.memory.note(number, span.start, product)
            return torch.addmm(product, given @ lora[number][0], lora[number][1]) if lora else product

        for index, layer in enumerate(self._body.layers):
            first = index * len(_PARTS)
            mixed = project(first, self._norm(rows, layer.input_layernorm))
            rows = rows + project(first + 1, self._attention(index, layer.self_attn, mixed, rotation, span))
            gate, up = project(first + 2, self._norm(rows, layer.post_attention_layernorm)).chunk(2, -1)
            rows = rows + project(first + 3, functional.silu(gate) * up)
        return self._norm(rows, self._body.norm)

    def _attention(
        self, index: int, module: Any, mixed: torch.Tensor, rotation: Sequence[torch.Tensor], span: Span
    ) -> torch.Tensor:
        heads, (cos, sin) = self._heads, rotation
        turned, value = mixed.view(len(mixed), -1, module.head_dim).split([sum(heads), heads[1]], 1)
        if hasattr(module, "q_norm"):
            query, key = turned.split(heads, 1)
            turned = torch.cat([self._norm(query, module.q_norm), self._norm(key, module.k_norm)], 1)
        query, key = torch.addcmul(turned * cos, turned.roll(module.head_dim // 2, -1), sin).split(heads, 1)
        return attend(index, query, key, value, span, module.scaling).flatten(1)

    def _norm(self, rows: torch.Tensor, module: Any) -> torch.Tensor:
        return functional.rms_norm(rows, module.weight.shape, module.weight, self._epsilon)

    def _lora(self) -> list[Lora]:
        return [joined_lora(layers, self.head.weight.dtype) for layers in self._adapted]

    def _linears(self) -> list[list[Any]]:
        return [[layer.get_submodule(name) for name in part] for layer in self._body.layers for part in _PARTS]
