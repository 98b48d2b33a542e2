"""Jobs for a fleet without episodes, and the mock cloud's side of the story."""

import asyncio
import contextlib
import functools

import trainwright as tw
from trainwright.store.home import Home
from trainwright.store.ledger import Payer
from trainwright_mock.cloud import MockCloud
from trainwright_mock.config import MockConfig
from validation import validate


@functools.cache
def bundle(spec="calc_chain:tiny"):
    engine = tw.Engine()
    family = engine.family(task := engine.task(spec))
    job = validate(family.reference(task), family, task, engine.registry.get("inner_trainer", "torch")()).job
    tables = {"trainer": {"type": "torch"}, "evaluator": {"type": "torch"}}
    return tw.Bundle(task=task, model=task.models[0], items=({"prompt": "p"},) * 4, job=job, **tables)


def enqueue(path, count, provider="mock", **budget):
    """Queue jobs that nobody waits for. `trainwright worker` runs them."""
    with contextlib.closing(Home(path)) as home, home.database.transaction():
        for number in range(count):
            job, payer = bundle().model_copy(update={"seed": number}), Payer(episode=f"ep-{number}", budget=budget)
            home.queue.join(f"job{number}", "nobody", provider, job, payer)
        home.database.execute("DELETE FROM waiters")


def mock_cloud(path, speed):
    return MockCloud(MockConfig(speed=speed), path / "providers/mock")


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value
