"""calc_chain's reference job under the `torch` trainer and under TRL, in a new home. Run it on a quiet machine.

It needs `pip install trl==1.20.0`. Give it a number of steps to shorten the job.
"""

import asyncio
import os
import re
import sys
import tempfile
from pathlib import Path

import psutil
import trl_trainer

import trainwright as tw
from trainwright.interval import paired_interval


def peak_gb():
    """Of the runner, which is still warm."""
    statuses = [Path(f"/proc/{child.pid}/status").read_text() for child in psutil.Process().children()]
    return (
        max(int(kilobytes) for status in statuses for kilobytes in re.findall(r"VmHWM:\s*(\d+)", status)) * 1024 / 1e9
    )


async def main(home, steps):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    episodes, peaks = [], []
    for trainer in ("torch", "trl"):
        settings = tw.Settings(home=home, inner={"type": trainer})
        async with tw.Engine(settings, registry=tw.Registry([trl_trainer])) as engine:
            task = engine.task().shortened(steps)
            task = task.model_copy(update={"limits": task.limits.model_copy(update={"train_seconds": 7200})})
            episodes.append(e := await engine.run_episode(task, engine.policy(task, 0), 0))
            assert e.status == "completed" and not e.cached, Path(e.path, "job.log").read_text()
            peaks.append(peak_gb())
        trained = f"{e.settings.steps} steps and {e.result.trained.tokens:,} tokens in {e.train_seconds:.1f} s"
        print(f"{trainer}: {trained}; {e.pre:.3f} -> {e.post:.3f}; peak {peaks[-1]:.2f} GB", flush=True)
    ours, theirs = episodes
    low, high = paired_interval(ours.result.scores, theirs.result.scores)
    ratio = theirs.train_seconds / ours.train_seconds
    print(f"{ratio:.1f} times as fast; the score differs by {ours.post - theirs.post:+.3f} ({low:+.3f} to {high:+.3f})")
    assert ratio >= 5 and high >= 0 and peaks[0] < 4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        asyncio.run(main(home, int(sys.argv[1]) if sys.argv[1:] else 0))
