"""Work that runs at once."""

import ast
import asyncio
import contextlib
import functools
import sys
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")
_PARSE_RETRIES = 5


async def together(work: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Like `asyncio.gather`, but a failure ends the rest before it is raised, so that no job is left running."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one) for one in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in tasks]


@functools.cache
def let_threads_parse() -> None:
    """Before Python 3.11.8, `ast.parse` can raise SystemError when another thread parses too. Make it try again.

    Any family or library may call it, so no lock of ours would do.
    """
    if sys.version_info >= (3, 11, 8):
        return
    parse = ast.parse

    @functools.wraps(parse)
    def retrying(*arguments: Any, **options: Any) -> Any:
        for _ in range(_PARSE_RETRIES):
            with contextlib.suppress(SystemError):
                return parse(*arguments, **options)
        return parse(*arguments, **options)

    ast.parse = retrying
