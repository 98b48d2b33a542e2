"""The operations of a decoder layer, with backward passes that keep fewer tensors and read memory less than autograd's.

Each function skips autograd altogether when no gradient is needed, because sampling is sensitive to its overhead.
"""

from typing import Any

import torch
from torch.nn import functional

from trainwright_torch.fused_linear import FusedLinear, FusedLora


def lora_linear(
    inputs: torch.Tensor, linear: FusedLinear, lora: FusedLora | None, *, only_for_gradient: bool = False
) -> torch.Tensor:
    """Apply a frozen layer and its LoRA matrices. Without those, the result is not differentiable.

    With `only_for_gradient`, the result has the right backward pass, but its values are not computed.
    """
    if lora is None:
        return linear.multiply(inputs)
    if torch.is_grad_enabled():
        return _apply(_LoraLinear, inputs, lora.down, lora.up, linear, only_for_gradient)
    if lora.down.dtype == inputs.dtype:
        return linear.multiply(inputs).addmm_(inputs @ lora.down, lora.up)
    return linear.multiply(inputs).add_((inputs.to(lora.down.dtype) @ lora.down @ lora.up).to(inputs.dtype))


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Normalize in float32, and return the result in the type of the frozen `weight`."""
    if inputs.is_cuda:  # Only there does torch have fused kernels for both directions.
        return torch.rms_norm(inputs.to(weight.dtype), weight.shape, weight, epsilon)
    if inputs.requires_grad:
        return _apply(_RmsNorm, inputs, weight, epsilon)
    return torch.rms_norm(inputs, weight.shape, None, epsilon).to(weight.dtype).mul_(weight)


def swiglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    """Return `silu(gate) * up`, where `gate` and `up` are the halves of the last axis."""
    if gate_and_up.requires_grad:
        return _apply(_SwiGlu, gate_and_up)
    gate, up = gate_and_up.chunk(2, -1)
    return functional.silu(gate).mul_(up)


def _apply(function: Any, *arguments: object) -> torch.Tensor:
    output: torch.Tensor = function.apply(*arguments)
    return output


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        down: torch.Tensor,
        up: torch.Tensor,
        linear: FusedLinear,
        only_for_gradient: bool,
    ) -> torch.Tensor:
        low_rank = inputs @ down
        ctx.linear = linear
        ctx.save_for_backward(inputs, low_rank, down, up)
        if only_for_gradient:
            return inputs.new_zeros(()).expand(len(inputs), up.shape[1])
        return linear.multiply(inputs).addmm_(low_rank, up)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, low_rank, down, up = ctx.saved_tensors
        gradient = gradients[0]
        low_rank_gradient = gradient @ up.T
        input_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = ctx.linear.input_gradient(gradient).addmm_(low_rank_gradient, down.T)
        return input_gradient, (low_rank_gradient.T @ inputs).T, low_rank.T @ gradient, None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        reciprocal = (length.square() / inputs.shape[-1] + epsilon).rsqrt()
        normalized: torch.Tensor = (inputs * reciprocal).to(weight.dtype)
        ctx.save_for_backward(normalized, reciprocal, weight)
        return normalized * weight

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        normalized, reciprocal, weight = ctx.saved_tensors
        gradient = gradients[0] * weight
        projection = (gradient * normalized).mean(-1, keepdim=True)
        return gradient.addcmul_(normalized, projection, value=-1).float().mul_(reciprocal), None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate_and_up)
        return swiglu(gate_and_up.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        gate, up = ctx.saved_tensors[0].chunk(2, -1)
        result = torch.empty_like(ctx.saved_tensors[0])
        gate_gradient, up_gradient = result.chunk(2, -1)
        torch.ops.aten.silu_backward(gradients[0] * up, gate, grad_input=gate_gradient)
        torch.mul(functional.silu(gate), gradients[0], out=up_gradient)
        return result
