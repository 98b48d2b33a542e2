"""Helpers for running coroutines."""

import asyncio
import inspect
from collections.abc import Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


async def together(work: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Run coroutines concurrently and return their results in order.

    Unlike `asyncio.gather`, this cancels the other coroutines before it raises the first failure, so that no job is
    left running.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine from synchronous code, even if an event loop is already running in this thread."""
    with ThreadPoolExecutor(max_workers=1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


def wait_for(result: Any) -> Any:
    """Return what a function gave, after running it to its end if the function was defined with `async def`."""
    return run_blocking(result) if inspect.iscoroutine(result) else result
