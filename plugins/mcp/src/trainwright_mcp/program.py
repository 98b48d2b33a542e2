"""Starts an agent's program under the supervisor, with the private files hidden from it."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from trainwright_mcp import isolation

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))


def script_command(path: str) -> list[str]:
    """Return the command that runs a script which needs only the standard library."""
    return [sys.executable, "-I", "-S", path]


async def choose_mechanism(hidden: Sequence[Path]) -> str:
    """Return the best mechanism that can hide these paths on this machine, or `isolation.NONE`."""
    process = await asyncio.create_subprocess_exec(
        *_isolation_command("choose", hidden), stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    return output.decode().strip() or isolation.NONE


@contextlib.asynccontextmanager
async def running(
    program: Sequence[str],
    *,
    variables: Mapping[str, str],
    folder: Path,
    log: Path,
    mechanism: str,
    hidden: Sequence[Path],
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run a program in a new subfolder of `folder`. When the block ends, its processes and `folder` are gone."""
    (folder / "work").mkdir()
    (folder / "tmp").mkdir()
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", _SUPERVISOR, str(folder), *_isolation_command(mechanism, hidden), *program),
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder / "work",
            env={**variables, "PWD": str(folder / "work"), "TMPDIR": str(folder / "tmp")},
            start_new_session=True,  # Ctrl-C and a kill of the controller's group must leave the supervisor at work.
        )
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        await process.wait()


def _isolation_command(mechanism: str, hidden: Sequence[Path]) -> list[str]:
    return [*script_command(isolation.__file__), mechanism, json.dumps([str(path) for path in hidden])]
