"""The base models that this process keeps loaded between jobs."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from trainwright import Model
from trainwright_torch.config import Runtime
from trainwright_torch.learner import Learner

_KEPT = 2
"""As many as a first-party task offers."""

_idle: dict[tuple[Model, Runtime], Learner] = {}


@contextlib.contextmanager
def borrowed(model: Model, runtime: Runtime) -> Iterator[Learner]:
    """The model without an adapter. It goes back only if all went well and its revision says which weights it has."""
    learner = _idle.pop((model, runtime), None)
    if learner is None:
        for key in list(_idle)[: max(0, len(_idle) + 1 - _KEPT)]:
            del _idle[key]
            gc.collect()
        print(f"loading the weights of {model.name}", flush=True)
        learner = Learner(model, runtime)
    yield learner
    learner.drop_adapter()
    if learner.device.type == "cuda":
        torch.cuda.empty_cache()
    if model.revision:
        _idle[model, runtime] = learner
