"""Measures the time and peak memory needed to load a dataset task with 100,000 rows and with a million rows.

To measure other sizes, give two numbers of rows as arguments.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

MAX_BYTES_PER_ROW = 600
"""Jobs get every train row, so a task keeps those rows and the distinct answers in memory."""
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
    small, large = map(int, sys.argv[1:] or (100_000, 1_000_000))
    peaks = []
    for rows in (small, large):
        seconds, peak_mb = measure(rows)
        print(f"{rows:,} rows: {seconds:.0f} s of processor time, {peak_mb:.0f} MB")
        peaks.append(peak_mb)
    bytes_per_row = (peaks[1] - peaks[0]) * 2**20 / (large - small)
    print(f"Each further row takes {bytes_per_row:.0f} bytes.")
    assert bytes_per_row < MAX_BYTES_PER_ROW, "a row must take little more memory than its text"
