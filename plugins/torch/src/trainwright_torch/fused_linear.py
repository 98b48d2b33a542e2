"""Fuses linear layers that share an input, such as the query, key and value projections, into one matrix product.

`FusedLinear` fuses the frozen base weights, and `fuse_lora` fuses their LoRA matrices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_FLOAT16_TOLERANCE = 2.0**-24
"""The spacing of float16's smallest numbers.

A weight that was saved in float16 or bfloat16 changes by less than this when it is converted to float16.
"""


class FusedLinear:
    """Applies several frozen linear layers to one input, and concatenates their outputs.

    On an x86 CPU, float32 weights that float16 can represent are also packed for FBGEMM, which stores weights in
    float16 and multiplies in float32. Sampling on a CPU is limited by memory bandwidth, so smaller weights are faster.
    """

    def __init__(self, linears: Sequence[torch.nn.Linear]) -> None:
        self.weight = _concatenate_in_place([linear.weight for linear in linears])
        self._bias = None
        if linears[0].bias is not None:
            self._bias = _concatenate_in_place([linear.bias for linear in linears])
        self._packed = _pack(self.weight, self._bias) if _can_pack(self.weight) else None

    def __call__(self, inputs: torch.Tensor, saved_output: torch.Tensor | None = None) -> torch.Tensor:
        """Apply the layers. The result is differentiable with respect to `inputs`.

        `saved_output` is the result of an earlier call on the same inputs. Passing it skips the multiplication.
        """
        if inputs.requires_grad:
            apply: Callable[..., torch.Tensor] = _FrozenLinearFunction.apply
            return apply(inputs, self, saved_output)
        return self.multiply(inputs) if saved_output is None else saved_output

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return `inputs @ weight.T + bias`. Call the object itself instead if a gradient is needed."""
        if torch.is_autocast_enabled("cpu"):
            return functional.linear(inputs, self._in_bfloat16, self._bias)
        if self._packed is None:
            return functional.linear(inputs, self.weight, self._bias)
        return _multiply_packed(inputs, self._packed)

    def input_gradient(self, output_gradient: torch.Tensor) -> torch.Tensor:
        """Return the gradient with respect to the inputs. The weights are frozen, so they need no gradient."""
        if output_gradient.dtype == torch.bfloat16:
            return output_gradient @ self._in_bfloat16
        if self._packed is None:
            return output_gradient @ self.weight
        return _multiply_packed(output_gradient, self._packed_transpose)

    @functools.cached_property
    def _in_bfloat16(self) -> torch.Tensor:
        """Convert the weight once for mixed precision, since autocast would convert it again in every pass."""
        return self.weight.bfloat16()

    @functools.cached_property
    def _packed_transpose(self) -> Any:
        """Pack the transposed weight on first use, because only training needs it."""
        return _pack(self.weight.T.contiguous(), None)


class _FrozenLinearFunction(torch.autograd.Function):
    """Connects a `FusedLinear` to autograd, which can differentiate neither FBGEMM's kernel nor a saved output."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, linear: FusedLinear, saved_output: torch.Tensor | None) -> torch.Tensor:
        ctx.linear = linear
        return linear.multiply(inputs) if saved_output is None else saved_output

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.linear.input_gradient(output_gradients[0]), None, None


class FusedLora(NamedTuple):
    """The LoRA matrices of one `FusedLinear`. They add `inputs @ down @ up` to its output."""

    down: torch.Tensor
    """The layers' A matrices, transposed and side by side."""
    up: torch.Tensor
    """The layers' B matrices, transposed and scaled by alpha / rank, as the blocks of a block-diagonal matrix."""


def fuse_lora(layers: Sequence[Any], dtype: torch.dtype) -> FusedLora:
    """Fuse the matrices of PEFT's LoRA layers. Gradients flow back from the result to PEFT's parameters.

    LoRA is never merged into the base weight, because bfloat16 would round the small update away.
    """
    down = torch.cat([layer.lora_A["default"].weight for layer in layers])
    up = torch.block_diag(*(layer.lora_B["default"].weight * layer.scaling["default"] for layer in layers))
    return FusedLora(down.T.to(dtype), up.T.to(dtype).contiguous())


def _concatenate_in_place(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate the parameters, and turn each into a view of the result so that no extra memory is used."""
    if len(parameters) == 1:
        return parameters[0].data
    fused = torch.cat([parameter.data for parameter in parameters])
    views = fused.split([len(parameter) for parameter in parameters])
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view
    return fused


def _can_pack(weight: torch.Tensor) -> bool:
    """Return whether FBGEMM can run this weight, and float16 can hold it without a loss of precision."""
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if not (has_fbgemm and weight.is_cpu and weight.dtype == torch.float32):
        return False
    rounding_error = weight.half().float().sub_(weight).abs_().max()
    return bool(rounding_error <= _FLOAT16_TOLERANCE)


def _pack(weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def _multiply_packed(inputs: torch.Tensor, packed: Any) -> torch.Tensor:
    output: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
    return output
