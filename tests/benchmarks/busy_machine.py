"""Times a baseline and a short job on an idle machine, and again beside one busy process for each core.

Usage: python tests/benchmarks/busy_machine.py
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loky

TASK = 'family = "calc_chain"\n[limits]\nmax_steps = 4'
MOST_SLOWDOWN = 3


def time_commands(busy_processes):
    """Return the seconds that `baselines` and then `run` take in a new home."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "task.toml").write_text(TASK)
        for _ in range(busy_processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        for command in ("baselines", "run"):
            started = time.perf_counter()
            arguments = [sys.executable, "-m", "trainwright", command, "--task", "task.toml"]
            subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
            seconds[command] = time.perf_counter() - started
    return seconds


if __name__ == "__main__":
    idle, busy = time_commands(0), time_commands(loky.cpu_count())
    for command in idle:
        ratio = busy[command] / idle[command]
        print(f"{command}: {idle[command]:.0f} s idle, {busy[command]:.0f} s busy, {ratio:.2f} times as long")
    assert all(busy[command] <= MOST_SLOWDOWN * idle[command] for command in idle)
