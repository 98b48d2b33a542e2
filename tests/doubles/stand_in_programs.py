"""Helpers for the stand-ins for `rl` and `vllm`, which run as separate programs and do not import Trainwright."""

import json
import os
import subprocess
import sys
from pathlib import Path

INSTALL_FOLDER = Path(os.environ["PRIME_RL_STACK"])
SCRIPT = json.loads((INSTALL_FOLDER / "script.json").read_text())
"""The behaviour that the test chose with `StandInInstallation.set_script`."""


def record(name, value):
    """Store a value for `StandInInstallation.recorded`, and return its index among the values under `name`."""
    with (INSTALL_FOLDER / f"{name}.jsonl").open("a+") as file:
        file.write(json.dumps(value) + "\n")
        file.seek(0)
        return len(file.readlines()) - 1


def record_launch(program):
    """Record this program's arguments and environment, and return how many times it was launched before."""
    return record(program, {"arguments": sys.argv[1:], "environment": dict(os.environ)})


def start_orphan_process(ignore_sigterm):
    """Start a process that is hard to clean up, and record its id together with this program's.

    Like torchrun's subprocesses, the process has its own session. Its parent also exits at once.
    """
    trap = "trap '' TERM;" if ignore_sigterm else ""
    orphan_pid = subprocess.check_output(["sh", "-c", f"{trap} sleep 300 >&- & echo $!"], start_new_session=True)
    record("pids", os.getpid())
    record("pids", int(orphan_pid))
