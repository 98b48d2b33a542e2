"""A working folder with the stand-ins installed, driven through the library or the command line."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

import trainwright as tw
from trainwright.cli.main import execute

CONFIG = """task = "task.toml"
[inner]
type = "stand_in"
[evaluator]
type = "stand_in"
[eval]
seed = "tests"
"""
TASK = """family = "calc_chain"
eval_items = 64
models = [{ name = "weak", dialect = "compact" }]
"""


def install(site, distribution, module):
    """Make a module a plugin, as pip would."""
    info = site / f"{distribution.replace('-', '_')}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[trainwright]\n{module} = {module}\n")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def _heed_hangups():
    """Under nohup, a child would inherit the tests' deafness to SIGHUP."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Lab:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.home, self.signals, self.site = folder, folder / "runs", folder / "signals", folder / "site"
        self._capsys, self._started = capsys, []
        self.signals.mkdir()
        install(self.site, "stand-ins", "stand_ins")
        for name, skill in (("weak", 20), ("strong", 45)):
            (folder / name).mkdir()
            (folder / name / "config.json").write_text(json.dumps({"skill": skill}))
        (folder / "trainwright.toml").write_text(CONFIG)
        (folder / "task.toml").write_text(TASK)
        monkeypatch.syspath_prepend(self.site)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(self.site), str(Path(__file__).parent)]))
        monkeypatch.setenv("STAND_IN_SIGNALS", str(self.signals))

    def allow(self, **keys):
        """Set top-level keys of the task."""
        path = self.folder / "task.toml"
        path.write_text("".join(f"{key} = {value}\n" for key, value in keys.items()) + path.read_text())

    def engine(self, *overrides, **options):
        return tw.Engine(tw.load_settings(overrides=overrides), **options)

    async def episode(self, policy, *overrides, seed=0):
        async with self.engine(*overrides) as engine:
            return await engine.run_episode(engine.task(), policy, seed)

    def cli(self, *arguments):
        """The exit code, standard output and standard error."""
        self._capsys.readouterr()
        return execute([str(argument) for argument in arguments]), *self._capsys.readouterr()

    def json(self, *arguments, code=0):
        found, out, err = self.cli(*arguments, "--json")
        assert found == code, err
        return json.loads(out)

    def spawn(self, *arguments):
        command = [sys.executable, "-m", "trainwright", *arguments, "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._started.append(subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=_heed_hangups))
        return self._started[-1]

    def arrivals(self, stage):
        """The process ids that have reached a stage."""
        path = self.signals / f"{stage}.count"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def hold(self, stage):
        (self.signals / f"{stage}.hold").touch()

    def release(self, stage):
        (self.signals / f"{stage}.hold").unlink(missing_ok=True)

    def fail(self, stage, *faults):
        (self.signals / f"{stage}.faults").write_text(" ".join(faults))

    def close(self):
        for hold in self.signals.glob("*.hold"):
            hold.unlink()
        for process in self._started:
            process.kill()
            process.communicate()


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
