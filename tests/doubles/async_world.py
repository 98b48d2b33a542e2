"""A world whose tool is asynchronous."""

import asyncio


def make_item(level, rng):
    return {"prompt": f"What is in box {rng.randrange(10**6)}?", "answer": str(rng.randrange(100, 1000))}


async def peek(task) -> str:
    """Look in the box."""
    await asyncio.sleep(0.001)
    return task["answer"]


def solve(task):
    return [("peek", {})], task["answer"]


TOOLS = [peek]
