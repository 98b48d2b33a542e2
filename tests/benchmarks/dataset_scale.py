"""The time and peak memory of loading a dataset's task, at 100,000 rows and at a million."""

import subprocess
import sys
import tempfile
from pathlib import Path

LOAD = """
import resource, sys, time, trainwright
began = time.process_time()
trainwright.Engine().task(sys.argv[1])
print(time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""

if __name__ == "__main__":
    peaks = []
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "large.csv").open("w") as file:
                file.write("prompt,answer\n")
                file.writelines(
                    f"What is {n} plus {n % 97}? Think well before you reply.,{n + n % 97}\n" for n in range(rows)
                )
            (task := Path(folder, "task.toml")).write_text("family = 'dataset'\n[options]\nfile = 'large.csv'")
            seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", LOAD, task]).split())
        print(f"{rows:,} rows: {seconds:.0f} s of processor time, {peak:.0f} MB")
        peaks.append(peak)
    assert peaks[1] < 1.2 * peaks[0]
