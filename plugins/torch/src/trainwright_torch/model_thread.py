"""The single background thread in which the agent's model is loaded, sampled and trained.

Each thread that runs torch gets its own team of OpenMP threads, and several teams would slow each other down.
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
