"""Several frozen linear layers on one input, and their LoRA, as one product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

Lora = tuple[torch.Tensor, torch.Tensor]
"""The down and up matrices, ready to multiply from the right."""

_HALF_ERROR = 2.0**-24
"""The spacing of float16's smallest numbers. A weight that was saved in 16 bits moves by less than this."""


class Projection:
    def __init__(self, linears: Sequence[torch.nn.Linear]) -> None:
        self.weight = _joined([linear.weight for linear in linears])
        self._bias = None if linears[0].bias is None else _joined([linear.bias for linear in linears])
        self._packed = _pack(self.weight, self._bias) if _can_pack(self.weight) else None

    def product(self, rows: torch.Tensor) -> torch.Tensor:
        """Of the frozen weight alone, with no gradient."""
        return functional.linear(rows, self.weight, self._bias) if self._packed is None else _times(rows, self._packed)

    def back(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient @ self.weight if self._packed is None else _times(gradient, self._packed_back)

    @functools.cached_property
    def _packed_back(self) -> Any:
        return _pack(self.weight.T.contiguous(), None)

    def __call__(self, rows: torch.Tensor, known: torch.Tensor | None = None) -> torch.Tensor:
        """The product, with its gradient if `rows` has one. `known` is that product, if it was computed before."""
        if not rows.requires_grad:
            return self.product(rows) if known is None else known
        apply: Callable[..., torch.Tensor] = _Frozen.apply
        return apply(rows, self, known)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, projection: Projection, known: torch.Tensor | None) -> torch.Tensor:
        ctx.projection = projection
        return projection.product(rows) if known is None else known

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.projection.back(gradients[0]), None, None


def joined_lora(layers: Sequence[Any], dtype: torch.dtype) -> Lora:
    """PEFT's LoRA layers side by side. It is never merged into the weight, where bfloat16 would round it away."""
    down = torch.cat([layer.lora_A["default"].weight for layer in layers])
    up = torch.block_diag(*(layer.lora_B["default"].weight * layer.scaling["default"] for layer in layers))
    return down.T.to(dtype), up.T.to(dtype).contiguous()


def _joined(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """One tensor, of which the parameters become views, so that it takes no more memory."""
    if len(parameters) == 1:
        return parameters[0].data
    whole = torch.cat([parameter.data for parameter in parameters])
    for parameter, part in zip(parameters, whole.split([len(parameter) for parameter in parameters]), strict=True):
        parameter.data = part
    return whole


def _can_pack(weight: torch.Tensor) -> bool:
    """FBGEMM keeps a weight in float16 and multiplies in float32. Sampling on a CPU mostly waits for the weights."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm")):
        return False
    return bool(weight.half().float().sub_(weight).abs_().max() <= _HALF_ERROR)


def _pack(weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def _times(rows: torch.Tensor, packed: Any) -> torch.Tensor:
    product: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(rows, packed)
    return product
