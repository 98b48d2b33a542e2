"""Carries the products with the frozen weights from sampling over to training, which would compute the same again.

These products are most of a forward pass in float32 on a CPU. With bfloat16 instructions or on a GPU, computing them
again costs no more than storing them, so nothing is saved there.
"""

from collections.abc import Callable, Sequence

import torch

from trainwright_torch.fused_linear import FusedLinear

Multiply = Callable[[FusedLinear, torch.Tensor], torch.Tensor]
"""Returns what `FusedLinear.multiply` does, as a new tensor."""

_LEAST_USEFUL_SHARE = 1 / 3
"""If a smaller share of the nodes is saved, then merging saved and new rows costs most of what the saved ones gain."""
_NARROWING_ROWS = 6
"""The memory for one node's products holds about this many nodes' products of the narrowing layers alone."""


class SavedProducts:
    """Holds the frozen linear layers' outputs for the first nodes of a sampler's tree.

    There is memory for all the products of `capacity` nodes. If the tree may get far more nodes than that, then only
    the layers that narrow their input are saved, for more nodes. They take the most arithmetic for each saved value.
    """

    def __init__(self, capacity: int, expected_nodes: int) -> None:
        self._only_narrowing = capacity < _LEAST_USEFUL_SHARE * expected_nodes
        self._capacity = min(_NARROWING_ROWS * capacity, expected_nodes) if self._only_narrowing else capacity
        self._outputs: dict[FusedLinear, torch.Tensor] = {}

    def saving(self, nodes: Sequence[int]) -> Multiply:
        """Return a function that multiplies the inputs of these nodes, and saves the results that there is room for."""
        if min(nodes) >= self._capacity:
            return FusedLinear.multiply
        rows = torch.tensor(nodes).clamp(max=self._capacity)  # One extra row takes the results that do not fit.

        def multiply(linear: FusedLinear, inputs: torch.Tensor) -> torch.Tensor:
            output = linear.multiply(inputs)
            if self._only_narrowing and output.shape[1] >= inputs.shape[1]:
                return output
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
            if linear not in self._outputs:
                return linear.multiply(inputs)
            output = self._outputs[linear].index_select(0, rows)
            return output.index_copy_(0, missing, linear.multiply(inputs[missing])) if len(missing) else output

        return multiply
