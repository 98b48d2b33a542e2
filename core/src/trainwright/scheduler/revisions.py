"""Pins and checks each model, so that a baseline and the jobs that are compared with it use the same, sound weights."""

import asyncio

from trainwright.jobs.evaluation import Evaluator
from trainwright.registry import Registry
from trainwright.rollout.digest import digest
from trainwright.store.home import Home
from trainwright.tasks import models
from trainwright.tasks.task import Model

_CHECKS_VERSION = 1
"""Raise this when the checks change, so that homes check their models again."""


async def pin_revision(home: Home, model: Model) -> Model:
    """Return the model with its revision. For a model on the hub, a home keeps the first revision that it saw."""
    if models.is_folder(model.name):
        return model.model_copy(update={"revision": await asyncio.to_thread(models.current_revision, model)})
    fact = f"revision:{model.name}@{model.revision or ''}"
    revision = home.fact(fact)
    if revision is None:
        revision = home.settle(fact, await asyncio.to_thread(models.current_revision, model))
    return model.model_copy(update={"revision": revision})


async def check_once(home: Home, model: Model, evaluator: Evaluator, registry: Registry) -> Model:
    """Return a pinned model as the evaluator's `check_model` gives it. Only a check that passed is remembered."""
    call_formats = models.installed_call_formats(registry)
    inputs = (_CHECKS_VERSION, model.model_dump(), evaluator.name, [each.name for each in call_formats])
    fact = f"checked:{digest(inputs)}"
    stored = home.fact(fact)
    if stored is None:
        checked = await asyncio.to_thread(evaluator.check_model, model, call_formats)
        stored = home.settle(fact, checked.model_dump_json())
    return Model.model_validate_json(stored)
