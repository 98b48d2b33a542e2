"""Installs a kit and runs its jobs: `python3 KIT ROOT COMMAND [ARGUMENT ...]`. It is the kit's `__main__`.

prepare             start `install` apart from this connection; prints true once it is done
install             install and check the kit, unless that is done
start KEY SECONDS   start `run` apart from this connection, in place of any other job; the bundle is on stdin
run KEY SECONDS     run ROOT/jobs/KEY/bundle.json; with SECONDS 0, until stdin closes
poll KEY            prints the job's progress, or null once it has ended
pack KEY            prints a tar file of the job's outputs
stop                end every job

Status 3 says that this machine is of no use, and standard error why.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path
from typing import IO, Any

BAD_HOST = 3
_RUNNER = "import os, pathlib, sys, trainwright; trainwright.run_bundle(pathlib.Path(sys.argv[1])); os._exit(0)"
_TICK_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


class Useless(Exception):
    pass


def try_lock(path: Path) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def die_with_parent() -> None:
    """Ray kills a task's own children outright, and a runner left behind would keep its GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), None, None, None)


class Station:
    def __init__(self, kit: Path, root: Path) -> None:
        self.kit, self.root, self.jobs = kit, root, root / "jobs"
        self.home = root / "kits" / kit.resolve().stem
        for folder in (self.home, self.jobs):
            folder.mkdir(parents=True, exist_ok=True)
        (root / "heartbeat").touch()
        with zipfile.ZipFile(kit) as archive:
            self.plan = json.loads(archive.read("plan.json"))
        # Kits with the same pins share an environment.
        self.venv = root / "environments" / self.plan["environment"]
        self.python = self.plan["python"] or str(self.venv / "bin" / "python")
        saved = root / "environment.json"  # The container's, since an SSH session does not inherit it.
        self.environment = json.loads(saved.read_text()) if saved.exists() else dict(os.environ)
        self.environment.update(PYTHONPATH=str(self.home / "site"), PYTHONUNBUFFERED="1")
        self.environment.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

    def prepare(self) -> bool:
        if (self.home / "ready").exists():
            return True
        if (self.home / "failed").exists():
            raise Useless((self.home / "failed").read_text())
        self._detach(try_lock(self.home / "lock"), "install")
        return False

    def install(self) -> None:
        with (self.root / "install.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (self.home / "ready").exists():
                try:
                    self._install()
                except (Useless, OSError) as error:
                    (self.home / "failed").write_text(str(error))
                    raise Useless(str(error)) from None
                (self.home / "ready").touch()

    def _install(self) -> None:
        with zipfile.ZipFile(self.kit) as archive:
            archive.extractall(self.home)
        if not self.plan["python"]:
            tools, uv = self.root / "tools", str(self.root / "tools" / "bin" / "uv")
            if not os.path.exists(uv):
                self._call(
                    "installing uv", sys.executable, "-m", "pip", "install", "--target", str(tools), self.plan["uv"]
                )
            self._call(
                "making an environment",
                uv,
                "venv",
                "--allow-existing",
                "--python",
                self.plan["version"],
                str(self.venv),
            )
            self._call("installing libraries", uv, "pip", "install", "--python", self.python, *self.plan["pins"])
        self._call(
            "the preflight", self.python, "-P", "-m", "trainwright_fleet.preflight", json.dumps(self.plan["check"])
        )

    def _call(self, purpose: str, *command: str) -> None:
        done = subprocess.run(
            command, cwd=self.root, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            lines = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()
            raise Useless(f"{purpose} failed: {' '.join(lines[-3:])[-500:]}")

    def start(self, key: str, seconds: str) -> None:
        job, bundle = self.jobs / key, sys.stdin.buffer.read()
        if (job / "bundle.json").exists():
            return
        if not (self.home / "ready").exists():
            raise Useless("its container restarted")
        json.loads(bundle)  # A connection that drops also ends the input.
        self.stop()
        for other in self.jobs.iterdir():
            shutil.rmtree(other)
        job.mkdir()
        lock = try_lock(job / "lock")
        (job / "bundle.json").write_bytes(bundle)
        self._detach(lock, "run", key, seconds)

    def run(self, key: str, seconds: str) -> None:
        job, limit = self.jobs / key, float(seconds)
        (job / "outputs").mkdir(exist_ok=True)
        with (job / "outputs" / "job.log").open("ab") as log:
            command = [self.python, "-P", "-c", _RUNNER, str(job)]
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "close_fds": False}
            options["preexec_fn"] = die_with_parent
            runner = subprocess.Popen(command, env=self.environment, cwd=job, start_new_session=True, **options)
        deadline = time.monotonic() + (limit or float("inf"))
        try:
            while runner.poll() is None and time.monotonic() < deadline and not (job / "stop").exists():
                if select.select([] if limit else [sys.stdin], [], [], _TICK_SECONDS)[0]:
                    break
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(runner.pid, signal.SIGKILL)
            runner.wait()

    def poll(self, key: str) -> Any:
        job = self.jobs / key
        if not (job / "bundle.json").exists():
            raise Useless("it no longer has the job")
        if not is_locked(job / "lock"):
            return None
        progress = job / "progress.json"
        return json.loads(progress.read_bytes()) if progress.exists() else {"stage": "starting"}

    def pack(self, key: str) -> None:
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", dereference=True) as tar:
            for name in ("progress.json", "outputs"):
                if (self.jobs / key / name).exists():
                    tar.add(self.jobs / key / name, name)

    def stop(self) -> None:
        deadline = time.monotonic() + 30
        for job in self.jobs.iterdir():
            (job / "stop").touch()
            while is_locked(job / "lock"):
                if time.monotonic() > deadline:
                    raise Useless("a job on it will not end")
                time.sleep(_TICK_SECONDS)

    def _detach(self, lock: IO[bytes] | None, *arguments: str) -> None:
        """The command and all that it starts hold the lock, so it is free only once they have ended."""
        if lock:
            quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            command = [sys.executable, str(self.kit), str(self.root), *arguments]
            subprocess.Popen(command, pass_fds=[lock.fileno()], start_new_session=True, **quiet)


def main(kit: str, root: str, command: str, *arguments: str) -> None:
    try:
        answer = getattr(Station(Path(kit).absolute(), Path(root).absolute()), command)(*arguments)
    except (Useless, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_HOST)
    if command != "pack":
        print(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv)
