"""Attention over a prefix tree, and what a sampler remembers of the nodes that it has computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import functional
from transformers import AttentionInterface

from trainwright import InfrastructureFault

ATTENTION = "trainwright_tree"

_T = TypeVar("_T")


class Memory:
    """What one set of weights gave for each node. Tensors have the nodes along their second-last axis."""

    def __init__(self, *, room_for_products: int = 0) -> None:
        self._buffers: dict[object, torch.Tensor] = {}
        self._constants: dict[object, Any] = {}
        self._room = room_for_products
        self.products: dict[int, torch.Tensor] | None = {} if room_for_products else None
        """Each frozen projection's output at each node. They are most of a training pass over the same nodes."""

    def write(self, name: object, start: int, new: torch.Tensor) -> torch.Tensor:
        """Store the entries from `start` on, and return all up to their end."""
        stop = start + new.shape[-2]
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape[-2] < stop:
            grown = new.new_empty((*new.shape[:-2], stop + max(512, stop // 4), new.shape[-1]))
            if buffer is not None:
                grown[..., :start, :] = buffer[..., :start, :]
            buffer = self._buffers[name] = grown
        buffer[..., start:stop, :] = new
        return buffer[..., :stop, :]

    def read(self, name: object, nodes: Sequence[int]) -> torch.Tensor:
        return self._buffers[name][..., list(nodes), :]

    def keep(self, nodes: Sequence[int]) -> None:
        self.products = None
        for name in self._buffers:
            self.write(name, 0, self.read(name, nodes))

    def once(self, name: object, make: Callable[[], _T]) -> _T:
        if name not in self._constants:
            self._constants[name] = make()
        found: _T = self._constants[name]
        return found

    def note(self, projection: int, start: int, product: torch.Tensor) -> None:
        if self.products is None:
            return
        # One block, since training reuses each as it is freed. A piece for each pass would leave only small holes.
        if projection not in self.products:
            self.products[projection] = product.new_empty((self._room, product.shape[1]))
        self.products[projection][start : start + len(product)] = product


@dataclass(frozen=True)
class Span:
    """The nodes that one forward pass computes. Without a memory it must start at 0."""

    start: int
    columns: torch.Tensor | None
    """The nodes that any of them attends to, where leaving out the rest is worth a copy."""
    bias: torch.Tensor
    """A row for each of its nodes, and a column for each node that may be attended to."""
    deepest: int
    memory: Memory | None
    known: Callable[[int], torch.Tensor] | None = None
    """A frozen projection's output at these nodes, if sampling has left it."""

    @classmethod
    def of(cls, visible: torch.Tensor, like: torch.Tensor, **rest: Any) -> "Span":
        seen = visible.any(0)
        columns = seen.nonzero()[:, 0] if seen.sum() < 0.7 * len(seen) else None
        hidden = ~(visible if columns is None else visible[:, columns]).to(like.device)
        bias = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return cls(columns=None if columns is None else columns.to(like.device), bias=bias, **rest)


def attend(
    layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, span: Span, scale: float | None
) -> torch.Tensor:
    """Each of the three, and the result, has the shape (nodes, heads, width)."""
    nodes, heads, width = query.shape
    pair = torch.stack([key.transpose(0, 1), value.transpose(0, 1)])
    if span.memory is not None:
        pair = span.memory.write(layer, span.start, pair)
    if span.columns is not None:
        pair = pair.index_select(-2, span.columns)
    # Query heads that share a key head go in side by side, which spares a copy of the keys for each.
    shared = heads // key.shape[1]
    key, value = pair[:, :, None].expand(-1, -1, shared, -1, -1)
    query = query.view(nodes, -1, shared, width).permute(1, 2, 0, 3)
    output = functional.scaled_dot_product_attention(query, key, value, attn_mask=span.bias, scale=scale)
    return output.permute(2, 0, 1, 3).reshape(nodes, heads, -1)


def _for_transformers(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    span: Span = options["tree_span"]
    if span.deepest >= (options.get("sliding_window") or span.deepest + 1):
        raise InfrastructureFault("the context is longer than this model's sliding window, which is not supported")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend(module.layer_idx, query, key, value, span, options.get("scaling"))[None], None


AttentionInterface.register(ATTENTION, _for_transformers)
