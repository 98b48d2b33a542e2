"""The `torch` trainer and evaluator, with a count of the arithmetic in their products with the frozen weights.

Each writes its count and the peak memory of its process, or of its GPU, to a file in `$METER_FOLDER`.
"""

import contextlib
import json
import os
import resource
import sys
from pathlib import Path

import trainwright as tw
from trainwright_torch import TorchEvaluator, TorchTrainer

flops = 0


def start_counting():
    """Wrap the two methods that multiply by frozen weights. This must precede any other import of their module."""
    if "trainwright_torch.fused_linear" in sys.modules:
        return
    from trainwright_torch.fused_linear import FusedLinear

    def counted(method):
        def wrapper(linear, rows):
            global flops
            flops += 2 * len(rows) * linear.weight.numel()
            return method(linear, rows)

        return wrapper

    FusedLinear.multiply = counted(FusedLinear.multiply)
    FusedLinear.input_gradient = counted(FusedLinear.input_gradient)


@contextlib.contextmanager
def metering(role):
    import torch

    before = flops
    yield
    peak_gb = (torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024) / 1e9
    Path(os.environ["METER_FOLDER"], role).write_text(json.dumps({"flops": flops - before, "peak_gb": peak_gb}))


class MeteredTrainer(TorchTrainer):
    name = "metered"

    def prepare(self, model):
        start_counting()
        super().prepare(model)

    async def train(self, training, adapter):
        with metering("inner"):
            await super().train(training, adapter)


class MeteredEvaluator(TorchEvaluator):
    name = "metered"

    @contextlib.asynccontextmanager
    async def serve(self, model, adapter, limits):
        start_counting()
        async with super().serve(model, adapter, limits) as serving:
            with metering("evaluator"):
                yield serving


@tw.hookimpl
def register_inner_trainers(register):
    register(MeteredTrainer)


@tw.hookimpl
def register_evaluators(register):
    register(MeteredEvaluator)
