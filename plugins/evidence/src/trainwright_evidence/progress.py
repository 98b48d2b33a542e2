"""Reports the progress of a command that waits for many jobs."""

import itertools
import time
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from trainwright import Engine, Progress, together

_T = TypeVar("_T")


async def with_progress(engine: Engine, stage: str, work: Sequence[Awaitable[_T]]) -> list[_T]:
    """Await all of the work at once, and report how much of it has finished."""
    started, finished = time.monotonic(), itertools.count(1)

    async def report_after(awaitable: Awaitable[_T]) -> _T:
        result = await awaitable
        done = next(finished)
        seconds_left = (time.monotonic() - started) * (len(work) - done) / done
        engine.on_progress("", Progress(stage=stage, step=done, steps=len(work), seconds_left=seconds_left))
        return result

    return await together(map(report_after, work))
