"""Records a function's work on a GPU as a CUDA graph, which can then be replayed without running any Python."""

from collections.abc import Callable
from typing import Any

import torch


def can_record(network: Any) -> bool:
    """Return whether a Llama or Qwen model is on CUDA, and its RoPE does not choose its frequencies in Python."""
    rope_type = network.config.rope_parameters["rope_type"]
    return network.device.type == "cuda" and rope_type not in ("dynamic", "longrope")


class GraphRecorder:
    """Records graphs that share their memory. Only the latest of them may be replayed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # CUDA cannot record on its default stream.
        self._latest: torch.cuda.CUDAGraph | None = None
        """Keeping this graph keeps its memory pool, which the next graph takes over."""

    def record(self, function: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Return a function that repeats the kernels of `function`, on whatever their input tensors hold by then.

        Recording computes nothing. Every replay overwrites the same output tensor.
        """
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which the next training pass must fill again.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._latest = graph

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay
