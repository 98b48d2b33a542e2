"""Checks that the family `verifiers` gives each item the score that verifiers' own evaluation gives the same replies.

Usage: verifiers_tasksets.py COUNT TASK_FILE ...

Each task file must name a local taskset. A scripted model answers its first COUNT tasks in several ways.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import trainwright as tw

sys.path.insert(0, str(Path(__file__).parents[1] / "doubles"))
from verifiers_agreement import score_both_ways


async def main(count, task_files):
    print("| Taskset | Items | Equal scores | Different values | Mean |\n|---|---|---|---|---|")
    for task_file in task_files:
        with tempfile.TemporaryDirectory() as folder:
            engine = tw.Engine()
            task = engine.task(task_file)
            theirs, ours = await score_both_ways(engine, task, count, Path(folder))
        equal = sum(abs(first - second) < 1e-12 for first, second in zip(theirs, ours, strict=True))
        cells = [f"`{task.label}`", len(ours), equal, len(set(ours)), f"{sum(ours) / len(ours):.3f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), sys.argv[2:]))
