"""Helpers for tests that really install packages, into environments outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv", "--no-config")
MEMBERS = sorted(path.parent for pattern in ("core", "*/*") for path in ROOT.glob(f"{pattern}/pyproject.toml"))
"""The folder of each distribution in the repository, apart from the root's."""


def run(*command, code=0, **variables):
    """Run a command with extra environment variables, check that it exits with `code`, and return its output.

    The command does not inherit the variables through which it could import from the tests' own environment.
    """
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True, env=inherited | variables)
    assert process.returncode == code, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


class Venv:
    """A new virtual environment."""

    def __init__(self, path):
        self.bin = path / "bin"
        run(*UV, "venv", "--seed", "--python", sys.executable, path)

    def install(self, *targets):
        """Install with uv, which takes seconds where pip takes minutes. Torch is the build that test.sh fetched."""
        wheels = Path(sys.prefix, "wheels")
        links = ["--find-links", wheels] if wheels.is_dir() else []
        run(*UV, "pip", "install", "--python", self.bin / "python", *links, *targets)

    def uninstall(self, *names):
        run(*UV, "pip", "uninstall", "--python", self.bin / "python", *names)

    def evaluate(self, expression):
        """Return the value of a Python expression in this environment. It may use `importlib` and `trainwright`."""
        code = f"import importlib.util, json, trainwright; print(json.dumps({expression}))"
        return json.loads(run(self.bin / "python", "-c", code))

    def trainwright(self, *arguments, **options):
        """Run a command with --json, and return its parsed output. `options` go to `run`."""
        return json.loads(run(self.bin / "trainwright", *arguments, "--json", **options))

    def distributions(self):
        """Return the distributions that `trainwright plugins` lists, apart from the core."""
        return {plugin["distribution"] for plugin in self.trainwright("plugins")} - {"trainwright-core"}
