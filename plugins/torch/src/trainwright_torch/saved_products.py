"""Carries the products with the frozen weights from sampling over to training, which would compute the same again.

These products are most of a forward pass in float32 on a CPU. With bfloat16 instructions or on a GPU, computing them
again costs no more than storing them, so nothing is saved there.
"""

from collections.abc import Callable, Sequence

import torch

from trainwright_torch.fused_linear import FusedLinear

Multiply = Callable[[FusedLinear, torch.Tensor], torch.Tensor]
"""Returns what `FusedLinear.multiply` does, as a new tensor."""


class SavedProducts:
    """Holds each frozen linear layer's output for the first `capacity` nodes of a sampler's tree."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._outputs: dict[FusedLinear, torch.Tensor] = {}

    def saving(self, nodes: Sequence[int]) -> Multiply:
        """Return a function that multiplies the inputs of these nodes, and saves the results that there is room for."""
        if min(nodes) >= self._capacity:
            return FusedLinear.multiply
        rows = torch.tensor(nodes).clamp(max=self._capacity)  # One extra row takes the results that do not fit.

        def multiply(linear: FusedLinear, inputs: torch.Tensor) -> torch.Tensor:
            output = linear.multiply(inputs)
            if linear not in self._outputs:
                self._outputs[linear] = output.new_empty((self._capacity + 1, output.shape[1]))
            self._outputs[linear].index_copy_(0, rows, output)
            return output

        return multiply

    def reusing(self, nodes: Sequence[int | None]) -> Multiply:
        """Return a function that looks up the results of these nodes, and multiplies only those that are missing."""
        rows = torch.tensor([self._capacity if node is None else min(node, self._capacity) for node in nodes])
        (missing,) = torch.where(rows == self._capacity)
        if len(missing) == len(rows):
            return FusedLinear.multiply

        def multiply(linear: FusedLinear, inputs: torch.Tensor) -> torch.Tensor:
            output = self._outputs[linear].index_select(0, rows)
            return output.index_copy_(0, missing, linear.multiply(inputs[missing])) if len(missing) else output

        return multiply
