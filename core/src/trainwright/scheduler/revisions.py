"""Fixes the revision of each model, so that a baseline and the jobs that are compared with it use the same weights."""

import asyncio

from trainwright.store.home import Home
from trainwright.tasks import models
from trainwright.tasks.task import Model


async def pin_revision(home: Home, model: Model) -> Model:
    """Return the model with its revision. For a model on the hub, a home keeps the first revision that it saw."""
    if models.is_folder(model.name):
        return model.model_copy(update={"revision": await asyncio.to_thread(models.current_revision, model)})
    fact = f"revision:{model.name}@{model.revision or ''}"
    revision = home.fact(fact)
    if revision is None:
        revision = home.settle(fact, await asyncio.to_thread(models.current_revision, model))
    return model.model_copy(update={"revision": revision})
