"""The toy family's world: look a number up, and repeat it."""

import random
from typing import Any


def make_item(level: str, rng: random.Random) -> dict[str, Any]:
    return {"prompt": f"What is in box {rng.randrange(10**6)}?", "answer": str(rng.randrange(100, 1000))}


def peek(task: dict[str, Any]) -> str:
    """Look in the box."""
    return str(task["answer"])


def solve(task: dict[str, Any]) -> tuple[list[tuple[str, dict[str, Any]]], str]:
    return [("peek", {})], peek(task)


TOOLS = [peek]
