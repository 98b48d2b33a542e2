"""Helpers that give a fleet jobs without playing episodes, and that inspect the mock cloud."""

import asyncio
import contextlib
import functools

import trainwright as tw
from trainwright_mock.cloud import MockCloud
from trainwright_mock.config import MockConfig
from validation import validate


@functools.cache
def bundle(spec="calc_chain:tiny"):
    """Return a bundle of a task's reference job. This runs an event loop, so an async test must use a thread."""
    engine = tw.Engine()
    task = engine.task(spec)
    family = engine.family(task)
    trainer = engine.registry.get("inner_trainer", "torch")()
    job = validate(family.reference(task), family, task, trainer).job
    tables = {"trainer": {"type": "torch"}, "evaluator": {"type": "torch"}}
    return tw.Bundle(task=task, model=task.models[0], items=({"prompt": "p"},) * 4, job=job, **tables)


def enqueue(path, count, provider="mock", **budget):
    """Queue jobs that nobody waits for. `trainwright worker` runs them."""
    with contextlib.closing(tw.Home(path)) as home, home.database.transaction():
        for number in range(count):
            job = bundle().model_copy(update={"seed": number})
            payer = tw.Payer(episode=f"ep-{number}", budget=budget)
            home.queue.join(f"job{number}", "nobody", provider, job, payer)
        home.database.execute("DELETE FROM waiters")


def mock_cloud(path, speed):
    """Open the mock cloud of the home at `path`."""
    return MockCloud(MockConfig(speed=speed), path / "providers/mock")


async def eventually(condition, seconds=60):
    """Wait until `condition` returns a true value, and return that value."""
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value
