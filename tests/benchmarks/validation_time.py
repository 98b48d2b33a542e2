"""Measures how long validating a valid workspace takes, compared with starting a bare Python.

Usage: validation_time.py [TASK]
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trainwright as tw


async def main(folder):
    async with tw.Engine(tw.Settings(home=folder / "home")) as engine:
        task = engine.task(*sys.argv[1:])
        starter = engine.family(task).starter(task)
        validations, python_starts = [], []
        for number in range(20):
            # The engine remembers a workspace that passed, so each one must differ.
            files = {**starter, "notes.txt": str(number)}
            began = time.perf_counter()
            assert (await engine.validate_files(task, files)).ok
            validated = time.perf_counter()
            subprocess.run([sys.executable, "-c", ""], check=True)
            validations.append(validated - began)
            python_starts.append(time.perf_counter() - validated)
    median = statistics.median(validations)
    ratio = median / statistics.median(python_starts)
    print(f"first {validations[0]:.2f} s, then median {median:.3f} s and slowest {max(validations[1:]):.3f} s")
    print(f"the median is {ratio:.1f} times Python's start")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
