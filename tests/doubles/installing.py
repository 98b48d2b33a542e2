"""Real installs, outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv", "--no-config")
MEMBERS = sorted(path.parent for pattern in ("core", "*/*") for path in ROOT.glob(f"{pattern}/pyproject.toml"))


def run(*command, code=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment | variables)
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


class Venv:
    def __init__(self, path):
        self.bin = path / "bin"
        run(*UV, "venv", "--seed", "--python", sys.executable, path)

    def install(self, *targets):
        """With uv, which takes seconds where pip takes minutes, and with the build of torch that test.sh fetched."""
        wheels = Path(sys.prefix, "wheels")
        links = ["--find-links", wheels] if wheels.is_dir() else []
        run(*UV, "pip", "install", "--python", self.bin / "python", *links, *targets)

    def uninstall(self, *names):
        run(*UV, "pip", "uninstall", "--python", self.bin / "python", *names)

    def trainwright(self, *arguments, **options):
        return json.loads(run(self.bin / "trainwright", *arguments, "--json", **options))

    def distributions(self):
        return {plugin["distribution"] for plugin in self.trainwright("plugins")} - {"trainwright-core"}
