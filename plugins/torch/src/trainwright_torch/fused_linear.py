"""Fuses linear layers that share an input, such as the query, key and value projections, into one matrix product.

`FusedLinear` fuses the frozen base weights, and `fuse_lora` fuses their LoRA matrices.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from trainwright_torch.devices import cpu_has_bfloat16, has_fbgemm

_FLOAT16_TOLERANCE = 2.0**-24
"""The spacing of float16's smallest numbers.

A weight that was saved in float16 or bfloat16 changes by less than this when it is converted to float16.
"""
_MOST_ROWS_FOR_PACKED_BFLOAT16 = 256
"""With more rows than this, the time that the ordinary kernel spends on rearranging the weight no longer matters."""


class FusedLinear:
    """Applies several frozen linear layers to one input, and concatenates their outputs.

    Sampling multiplies few rows at a time, so on a CPU it is limited by reading the weights. They are therefore also
    kept packed, in 16 bits and in the order in which a kernel reads them. oneDNN runs packed bfloat16 weights. FBGEMM
    runs float32 weights that float16 can represent, and multiplies them in float32.
    """

    def __init__(self, linears: Sequence[torch.nn.Linear]) -> None:
        self.weight = _concatenate_in_place([linear.weight for linear in linears])
        self._bias = None
        if linears[0].bias is not None:
            self._bias = _concatenate_in_place([linear.bias for linear in linears])
        self._uses_fbgemm = _fits_fbgemm(self.weight)
        self._uses_onednn = self.weight.is_cpu and self.weight.dtype == torch.bfloat16 and cpu_has_bfloat16()

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return `inputs @ weight.T + bias`. Autograd cannot differentiate this, so use `input_gradient`."""
        output: torch.Tensor
        if self._uses_fbgemm:
            output = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed_for_fbgemm)
        elif self._uses_onednn and len(inputs) <= _MOST_ROWS_FOR_PACKED_BFLOAT16:
            output = torch.ops.mkldnn._linear_pointwise(inputs, self._packed_for_onednn, self._bias, "none", [], "")
        else:
            output = functional.linear(inputs, self.weight, self._bias)
        return output

    def input_gradient(self, output_gradient: torch.Tensor) -> torch.Tensor:
        """Return the gradient with respect to the inputs. The weights are frozen, so they need no gradient."""
        if not self._uses_fbgemm:
            return output_gradient @ self.weight
        gradient: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(output_gradient, self._transpose_for_fbgemm)
        return gradient

    @functools.cached_property
    def _packed_for_onednn(self) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)

    @functools.cached_property
    def _packed_for_fbgemm(self) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(self.weight, self._bias)

    @functools.cached_property
    def _transpose_for_fbgemm(self) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(self.weight.T.contiguous(), None)


class FusedLora(NamedTuple):
    """The LoRA matrices of one `FusedLinear`. They add `inputs @ down @ up` to its output."""

    down: torch.Tensor
    """The layers' A matrices, transposed and side by side."""
    up: torch.Tensor
    """The layers' B matrices, transposed and scaled by alpha / rank, as the blocks of a block-diagonal matrix."""

    def unstack(self) -> list["FusedLora"]:
        """Split the result of `fuse_lora` into the matrices of each group."""
        return list(map(FusedLora, self.down.unbind(), self.up.unbind()))


def fuse_lora(groups: Sequence[Sequence[Any]], dtype: torch.dtype) -> FusedLora:
    """Fuse the matrices of each group of PEFT's LoRA layers, and stack the results along a new first axis.

    The groups must be alike in their shapes and their scaling. Gradients flow back from the result to PEFT's
    parameters. LoRA is never merged into the base weight, because bfloat16 would round the small update away.
    """
    downs, ups = [], []
    for layers in zip(*groups, strict=True):
        downs.append(torch.stack([layer.lora_A["default"].weight for layer in layers]))
        ups.append(torch.stack([layer.lora_B["default"].weight for layer in layers]) * layers[0].scaling["default"])
    rank = downs[0].shape[1]
    diagonal = [functional.pad(up, (index * rank, (len(ups) - 1 - index) * rank)) for index, up in enumerate(ups)]
    return FusedLora(torch.cat(downs, 1).to(dtype).mT, torch.cat(diagonal, 1).to(dtype).mT)


def lora_matrices(loras: Sequence[FusedLora]) -> list[torch.Tensor]:
    """Return all the matrices in one list, as autograd takes them."""
    return [matrix for lora in loras for matrix in lora]


def _concatenate_in_place(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate the parameters, and turn each into a view of the result so that no extra memory is used."""
    if len(parameters) == 1:
        return parameters[0].data
    fused = torch.cat([parameter.data for parameter in parameters])
    views = fused.split([len(parameter) for parameter in parameters])
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view
    return fused


def _fits_fbgemm(weight: torch.Tensor) -> bool:
    """Return whether FBGEMM can run this weight, and float16 can hold it without a loss of precision."""
    if not (has_fbgemm() and weight.is_cpu and weight.dtype == torch.float32):
        return False
    rounding_error = weight.half().float().sub_(weight).abs_().max()
    return bool(rounding_error <= _FLOAT16_TOLERANCE)
