"""Trains calc_chain's reference job with the `torch` trainer and with TRL, and compares speed, memory and score.

Usage: python tests/benchmarks/against_trl.py [STEPS]

STEPS shortens the job. The benchmark needs `pip install trl==1.20.0` and an idle machine. It uses a new home.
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


def runner_peak_memory_gb():
    """Return the peak memory of the runner, a child process that stays alive after its job."""
    peak_kilobytes = []
    for child in psutil.Process().children():
        status = Path(f"/proc/{child.pid}/status").read_text()
        peak_kilobytes += [int(value) for value in re.findall(r"VmHWM:\s*(\d+)", status)]
    return max(peak_kilobytes) * 1024 / 1e9


def let_the_runner_import_trl_trainer():
    paths = [str(Path(__file__).parent)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


async def run_reference_job(trainer, home, steps):
    """Play one episode with the named inner trainer, and return the episode and the peak memory in GB."""
    settings = tw.Settings(home=home, inner={"type": trainer})
    async with tw.Engine(settings, registry=tw.Registry([trl_trainer])) as engine:
        task = engine.task().shortened(steps)
        generous_limits = task.limits.model_copy(update={"train_seconds": 7200})
        task = task.model_copy(update={"limits": generous_limits})
        episode = await engine.run_episode(task, engine.policy(task, 0), 0)
        assert episode.status == "completed" and not episode.cached, Path(episode.path, "job.log").read_text()
        peak_gb = runner_peak_memory_gb()
    print(
        f"{trainer}: {episode.settings.steps} steps and {episode.result.trained.tokens:,} tokens",
        f"in {episode.train_seconds:.1f} s; {episode.pre:.3f} -> {episode.post:.3f}; peak {peak_gb:.2f} GB",
        flush=True,
    )
    return episode, peak_gb


async def main(home, steps):
    let_the_runner_import_trl_trainer()
    ours, our_peak_gb = await run_reference_job("torch", home, steps)
    theirs, _ = await run_reference_job("trl", home, steps)
    low, high = paired_interval(ours.result.scores, theirs.result.scores)
    speedup = theirs.train_seconds / ours.train_seconds
    difference = ours.post - theirs.post
    print(f"{speedup:.1f} times as fast; the score differs by {difference:+.3f} ({low:+.3f} to {high:+.3f})")
    assert speedup >= 5
    assert high >= 0, "the torch trainer scores significantly worse than TRL"
    assert our_peak_gb < 4


if __name__ == "__main__":
    max_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 0  # With 0, the job keeps its full length.
    with tempfile.TemporaryDirectory() as temporary_home:
        asyncio.run(main(temporary_home, max_steps))
