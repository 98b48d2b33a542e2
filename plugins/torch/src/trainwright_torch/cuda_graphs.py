"""Records a function's work on a GPU as a CUDA graph, which can then be replayed without running any Python.

Launching a small model's kernels from Python takes several times as long as running them. A graph repeats the same
kernels on the same memory, so all that differs between its replays has to be the content of its input tensors.
"""

import contextlib
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Output = TypeVar("_Output")


def can_record(network: Any) -> bool:
    """Return whether a Llama or Qwen model is on CUDA, and its RoPE does not choose its frequencies in Python."""
    rope_type = network.config.rope_parameters["rope_type"]
    return network.device.type == "cuda" and rope_type not in ("dynamic", "longrope")


class GraphRecorder:
    """Records graphs that share their memory, so a replay may overwrite what the other graphs have computed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # CUDA cannot record on its default stream.
        self._latest: torch.cuda.CUDAGraph | None = None
        """Keeping this graph keeps its memory pool, which the next graph joins."""

    def record(self, function: Callable[[], _Output]) -> Callable[[], _Output]:
        """Return a function that replays the kernels of `function`, and always returns the same output tensors.

        Recording computes nothing.
        """
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which the next training pass must fill again.
        with torch.cuda.stream(self._stream), contextlib.ExitStack() as afterwards:
            if gc.isenabled():  # Collecting an old graph now would spoil the recording.
                gc.disable()
                afterwards.callback(gc.enable)
            graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
            afterwards.callback(graph.capture_end)
            output = function()
        self._latest = graph

        def replay() -> _Output:
            graph.replay()
            return output

        return replay
