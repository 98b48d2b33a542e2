"""Runs `improve` with its defaults on public data sets, and prints each one's report and how long the command took.

Usage: python tests/benchmarks/real_data.py DATA HOME MINUTES NAME...

NAME is `banking77`, `gsm8k` or a domain of CLINC150. See public_data.py for DATA. Use an idle machine.
"""

import subprocess
import sys
import time
from pathlib import Path

import public_data


def main(data, home, minutes, *names):
    for name in names:
        rows = public_data.find(Path(data).resolve(), name, Path(home, "data").resolve())
        command = [sys.executable, "-m", "trainwright", "improve", "--home", home, "--minutes", minutes]
        command += ["--task", rows.train, "--test", rows.test, "--prompt", rows.prompt, "--answer", rows.answer]
        began = time.monotonic()
        subprocess.run(command, check=True)
        print(f"{name} took {(time.monotonic() - began) / 60:.1f} minutes\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
