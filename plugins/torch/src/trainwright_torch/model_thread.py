"""The single background thread in which the agent's model is loaded, sampled and trained.

The memory allocator reserves what a thread has freed for that same thread. With a pool of threads, each thread would
hold on to its own gigabytes.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_EXECUTOR = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")


async def in_model_thread(function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Call `function(*arguments)` in the model thread, and return its result."""
    return await asyncio.get_running_loop().run_in_executor(_EXECUTOR, function, *arguments)
