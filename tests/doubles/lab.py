"""A project folder with the stand-in plugins installed, which a test uses through the library or the command line."""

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
MODEL_SKILLS = {"weak": 20, "strong": 45}
"""The percentage of items that each untrained stand-in model solves."""


def install(site, distribution, module):
    """Write the metadata that pip would write into the folder `site`, so that a module is found as a plugin."""
    info = site / f"{distribution.replace('-', '_')}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[trainwright]\n{module} = {module}\n")


def wait_until(condition, seconds=120):
    """Call `condition` until it returns a true value, and return that value. The test fails if time runs out."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def alive(process):
    """Return whether a psutil process exists and is not a zombie."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _restore_sighup():
    """Let a child process react to SIGHUP. If the tests run under nohup, the child would otherwise ignore it."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Lab:
    """A folder with a config, a task and two stand-in models.

    The stand-in trainer and evaluator run in other processes, so a test controls them through files in `signals`.
    They stop at the stages "baseline", "prepare", "train", "save" and "evaluate". See `stand_ins.reach_stage`.
    """

    def __init__(self, folder, monkeypatch, capsys):
        self.folder = folder
        self.home = folder / "runs"
        self.signals = folder / "signals"
        self.site = folder / "site"
        self._capsys = capsys
        self._processes = []

        self.signals.mkdir()
        install(self.site, "stand-ins", "stand_ins")
        for name, skill in MODEL_SKILLS.items():
            (folder / name).mkdir()
            (folder / name / "config.json").write_text(json.dumps({"skill": skill}))
        (folder / "trainwright.toml").write_text(CONFIG)
        (folder / "task.toml").write_text(TASK)
        monkeypatch.syspath_prepend(self.site)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(self.site), str(Path(__file__).parent)]))
        monkeypatch.setenv("STAND_IN_SIGNALS", str(self.signals))

    def allow(self, **keys):
        """Add top-level keys, such as `max_jobs`, to the task file."""
        path = self.folder / "task.toml"
        new_lines = "".join(f"{key} = {value}\n" for key, value in keys.items())
        path.write_text(new_lines + path.read_text())

    def engine(self, *overrides, **options):
        """Return an engine for this folder. Each override has the form "key=value"."""
        return tw.Engine(tw.load_settings(overrides=overrides), **options)

    async def episode(self, policy, *overrides, seed=0):
        """Run one episode in a new engine, and return its record."""
        async with self.engine(*overrides) as engine:
            return await engine.run_episode(engine.task(), policy, seed)

    def cli(self, *arguments):
        """Run a command in this process, and return its exit code, standard output and standard error."""
        self._capsys.readouterr()
        exit_code = execute([str(argument) for argument in arguments])
        out, err = self._capsys.readouterr()
        return exit_code, out, err

    def json(self, *arguments, code=0):
        """Run a command with --json, check that it exits with `code`, and return its parsed output."""
        exit_code, out, err = self.cli(*arguments, "--json")
        assert exit_code == code, err + out
        return json.loads(out)

    def run_real_torch_episode(self, model):
        """Train a model for one step with the real trainer and evaluator, and check that its weights came home."""
        task = f"family = 'calc_chain'\neval_items = 8\nmodels = [{json.dumps(model)}]\n"
        (self.folder / "task.toml").write_text(task + "[limits]\nmax_steps = 1\nmax_batch_size = 8\n")
        episode = self.json("run", "--set", "inner.type=torch", "--set", "evaluator.type=torch")
        assert (episode["status"], episode["simulated"]) == ("completed", False)
        assert "landlock" in episode["sandbox"] and Path(episode["path"], "adapter/adapter_model.safetensors").is_file()

    def spawn(self, *arguments):
        """Start a command with --json in a process group of its own, and return its process."""
        return self.spawn_python("-m", "trainwright", *arguments, "--json")

    def spawn_python(self, *arguments):
        """Start Python in a process group of its own, and return its process."""
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=_restore_sighup,
        )
        self._processes.append(process)
        return process

    def arrivals(self, stage):
        """Return a process id for each time that a stage was reached."""
        path = self.signals / f"{stage}.count"
        if not path.exists():
            return []
        return [int(pid) for pid in path.read_text().split()]

    def hold(self, stage):
        """Make every process that reaches a stage wait there until `release` is called."""
        (self.signals / f"{stage}.hold").touch()

    def release(self, stage):
        (self.signals / f"{stage}.hold").unlink(missing_ok=True)

    def fail(self, stage, *faults):
        """Make the next arrivals at a stage fail, one for each fault. `stand_ins.cause_fault` lists the faults."""
        (self.signals / f"{stage}.faults").write_text(" ".join(faults))

    def close(self):
        """Release every stage, and kill the processes that `spawn` started."""
        for hold in self.signals.glob("*.hold"):
            hold.unlink()
        for process in self._processes:
            process.kill()
            process.communicate()
