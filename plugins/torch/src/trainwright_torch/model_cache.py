"""Keeps base models loaded between the jobs that one process runs."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from trainwright import Model
from trainwright_torch.config import Runtime
from trainwright_torch.cpu import release_freed_memory
from trainwright_torch.devices import pick_dtype
from trainwright_torch.learner import Learner

_MAX_LOADED_MODELS = 2
"""A built-in task offers at most two base models."""

_idle_learners: dict[tuple[Model, str], Learner] = {}
"""The loaded models that are not in use, least recently used first."""


@contextlib.contextmanager
def cached_learner(model: Model, runtime: Runtime) -> Iterator[Learner]:
    """Yield the model without an adapter, loading it only if it is not in the cache.

    The model goes back into the cache afterwards, with two exceptions. If the block raised, the model's state is
    unknown. If the model has no revision, its name might refer to different weights next time.
    """
    learner = _idle_learners.pop((model, runtime.device), None)
    if learner and learner.dtype != pick_dtype(runtime.dtype, learner.device, learner.saved_config):
        learner = None  # Keeping a model in two types would take too much memory.
        gc.collect()
        release_freed_memory()
    if learner is None:
        _evict_to_make_room()
        print(f"loading the weights of {model.name}", flush=True)
        learner = Learner(model, runtime)
    yield learner
    learner.drop_adapter()
    if learner.device.type == "cuda":
        torch.cuda.empty_cache()
    if model.revision:
        _idle_learners[model, runtime.device] = learner


def _evict_to_make_room() -> None:
    while len(_idle_learners) >= _MAX_LOADED_MODELS:
        oldest = next(iter(_idle_learners))
        del _idle_learners[oldest]
        gc.collect()
