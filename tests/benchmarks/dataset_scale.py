"""Measures the time and peak memory needed to load a dataset task with 100,000 rows and with a million rows."""

import subprocess
import sys
import tempfile
from pathlib import Path

LOAD_SCRIPT = """
import resource, sys, time, trainwright
start = time.process_time()
trainwright.Engine().task(sys.argv[1])
print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def measure(rows):
    """Load a file with this many rows in a new process, and return the processor seconds and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "large.csv").open("w") as file:
            file.write("prompt,answer\n")
            for n in range(rows):
                file.write(f"What is {n} plus {n % 97}? Think well before you reply.,{n + n % 97}\n")
        task_file = Path(folder, "task.toml")
        task_file.write_text("family = 'dataset'\n[options]\nfile = 'large.csv'")
        seconds, peak_mb = subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT, task_file]).split()
    return float(seconds), float(peak_mb)


if __name__ == "__main__":
    peaks = []
    for rows in (100_000, 1_000_000):
        seconds, peak_mb = measure(rows)
        print(f"{rows:,} rows: {seconds:.0f} s of processor time, {peak_mb:.0f} MB")
        peaks.append(peak_mb)
    assert peaks[1] < 1.2 * peaks[0], "memory must not grow with the number of rows"
