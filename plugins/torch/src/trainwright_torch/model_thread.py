"""The one thread in which the controller does model work.

The allocator keeps what each thread has freed for that thread, so a pool of them holds gigabytes several times over.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_THREAD = ThreadPoolExecutor(1, "model")


async def in_model_thread(work: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work, *arguments)
