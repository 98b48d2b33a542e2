"""The commands of a kit that install it and run its jobs.

prepare                    Start `install` in the background. Prints true once the kit is installed.
install                    Install and check the kit, unless that has been done.
has_weights KEY            Print whether the job's weights have arrived.
receive_weights KEY COUNT  Unpack the weights that a job will evaluate, from a tar of COUNT files on standard input.
receive_token KEY          Store the Hugging Face token that the job may use, which is on standard input.
has_started KEY            Print whether the job has been started.
receive_checkpoint KEY N   Store the checkpoint that a job will resume from, which is N bytes on standard input.
checkpoint_version KEY     Print the size and the time of the job's checkpoint, or null if it has none.
read_checkpoint KEY TIME   Write the job's checkpoint to standard output, if it is still the one of that time.
start KEY SECONDS          Start `run` in the background, in place of any other job. The bundle is on standard input.
run KEY SECONDS            Run ROOT/jobs/KEY/bundle.json for at most SECONDS, or with 0 until standard input closes.
poll KEY                   Print the job's progress, or null once it has ended.
pack KEY                   Write a tar of the job's outputs to standard output.
stop                       End every job.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import importlib.util
import json
import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

UNUSABLE_HOST_STATUS = 3
_RUNNER = "import os, pathlib, sys, trainwright; trainwright.run_bundle(pathlib.Path(sys.argv[1])); os._exit(0)"
_CHECKPOINT = "checkpoints/checkpoint.tar"
_ADVICE_WITHOUT_PYPI = ". If the machine cannot reach PyPI, set provider.python to a Python that has the libraries"
_TOKEN = "hf_token"
_FIRST_DRIVER_FOR_CUDA_13 = 580
_TICK_SECONDS = 0.1
_STOP_SECONDS = 30
_CHUNK_BYTES = 2**20
_PR_SET_PDEATHSIG = 1


class UnusableHost(Exception):
    """This machine cannot run jobs."""


def try_lock(path: Path) -> IO[bytes] | None:
    """Lock a file and return it open, or return None if another process holds the lock."""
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
    """Have the kernel kill this process when its parent dies.

    Ray kills the children of a task without warning, and a runner that was left behind would keep its GPU.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), None, None, None)


class NodeDaemon:
    """Each public method is one command. Every command is a process of its own, so all state is in files."""

    def __init__(self, kit: Path, root: Path) -> None:
        self.kit = kit
        self.root = root
        self.jobs = root / "jobs"
        self.kit_folder = root / "kits" / kit.resolve().stem
        self.ready_file = self.kit_folder / "ready"
        self.failure_file = self.kit_folder / "failed"
        for folder in (self.kit_folder, self.jobs):
            folder.mkdir(parents=True, exist_ok=True)
        self._send_heartbeat()
        with zipfile.ZipFile(kit) as archive:
            self.plan = json.loads(archive.read("plan.json"))
        # Kits with the same pins share a virtual environment.
        self.venv = root / "environments" / self.plan["environment"]
        self.python = self.plan["python"] or str(self.venv / "bin" / "python")
        # An SSH session does not inherit the container's variables, so the watchdog saves them.
        saved = root / "environment.json"
        self.variables = json.loads(saved.read_text()) if saved.exists() else dict(os.environ)
        self.variables.update(PYTHONPATH=str(self.kit_folder / "site"), PYTHONUNBUFFERED="1")
        self.variables.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

    def prepare(self) -> bool:
        if self.ready_file.exists():
            return True
        if self.failure_file.exists():
            raise UnusableHost(self.failure_file.read_text())
        if lock := try_lock(self.kit_folder / "lock"):
            self._run_in_background([lock], "install")
        return False

    def install(self) -> None:
        with (self.root / "install.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.ready_file.exists():
                return
            try:
                self._install_and_check()
            except (UnusableHost, OSError) as error:
                self.failure_file.write_text(str(error))
                raise UnusableHost(str(error)) from None
            self.ready_file.touch()

    def has_weights(self, key: str) -> bool:
        return (self.jobs / key / "weights").is_dir()

    def receive_weights(self, key: str, count: str) -> None:
        weights = self.jobs / key / "weights"
        draft = weights.with_name(f"weights-{os.getpid()}.part")
        draft.mkdir(parents=True)
        try:
            received = self._extract_standard_input(draft)
            # A dropped connection also ends the input, and a tar that is cut between two files looks complete.
            if received != int(count):
                raise EOFError(f"only {received} of the {count} files of the weights arrived")
            if not weights.exists():
                draft.rename(weights)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def receive_token(self, key: str) -> None:
        path = self.jobs / key / _TOKEN
        path.parent.mkdir(exist_ok=True)
        path.touch(mode=0o600)
        path.write_bytes(sys.stdin.buffer.read())

    def has_started(self, key: str) -> bool:
        return (self.jobs / key / "bundle.json").exists()

    def receive_checkpoint(self, key: str, size: str) -> None:
        checkpoint = self.jobs / key / _CHECKPOINT
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        draft = checkpoint.with_name(f"{os.getpid()}.part")
        try:
            with draft.open("wb") as file:
                file.writelines(self._read_standard_input())
            if draft.stat().st_size != int(size):  # A dropped connection also ends the input.
                raise EOFError(f"only {draft.stat().st_size} of the {size} bytes of the checkpoint arrived")
            if not self.has_started(key):
                draft.replace(checkpoint)
        finally:
            draft.unlink(missing_ok=True)

    def checkpoint_version(self, key: str) -> tuple[int, int] | None:
        try:
            status = (self.jobs / key / _CHECKPOINT).stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns

    def read_checkpoint(self, key: str, modified: str) -> None:
        # The runner replaces the file and never changes it, so the copy that was opened stays whole.
        with (self.jobs / key / _CHECKPOINT).open("rb") as file:
            if os.fstat(file.fileno()).st_mtime_ns != int(modified):
                raise ValueError("the checkpoint has just been replaced")
            shutil.copyfileobj(file, sys.stdout.buffer, _CHUNK_BYTES)

    def start(self, key: str, seconds: str) -> None:
        job = self.jobs / key
        bundle = b"".join(self._read_standard_input())
        if self.has_started(key):
            return
        if not self.ready_file.exists():
            raise UnusableHost("the container restarted")
        json.loads(bundle)  # This raises if a dropped connection cut the input short.
        self.stop()
        for other in self.jobs.iterdir():
            if other != job:  # The job's own folder may hold its checkpoint, or the weights that it will evaluate.
                shutil.rmtree(other)
        job.mkdir(exist_ok=True)
        (job / "stop").unlink(missing_ok=True)
        lock = try_lock(job / "lock")
        (job / "bundle.json").write_bytes(bundle)
        self._run_in_background([lock] if lock else [], "run", key, seconds)

    def run(self, key: str, seconds: str) -> int | None:
        """Return the runner's exit status, or None if it had to be killed."""
        job = self.jobs / key
        limit = float(seconds)
        if (job / _TOKEN).exists():
            self.variables["HF_TOKEN"] = (job / _TOKEN).read_text()
        (job / "outputs").mkdir(exist_ok=True)
        with (job / "outputs" / "job.log").open("ab") as log:
            runner = subprocess.Popen(
                [self.python, "-P", "-c", _RUNNER, str(job)],
                env=self.variables,
                cwd=job,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=False,  # The runner inherits the job's lock.
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        deadline = time.monotonic() + (limit or math.inf)
        watched_inputs = [] if limit else [sys.stdin]
        try:
            while runner.poll() is None and time.monotonic() < deadline and not (job / "stop").exists():
                closed_inputs, _, _ = select.select(watched_inputs, [], [], _TICK_SECONDS)
                if closed_inputs:
                    break
            return runner.poll()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(runner.pid, signal.SIGKILL)
            runner.wait()

    def poll(self, key: str) -> Any:
        job = self.jobs / key
        if not self.has_started(key):
            raise UnusableHost("the machine no longer has the job")
        if not is_locked(job / "lock"):
            return None
        progress = job / "progress.json"
        return json.loads(progress.read_bytes()) if progress.exists() else {"stage": "starting"}

    def pack(self, key: str) -> None:
        with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", dereference=True) as tar:
            progress = self.jobs / key / "progress.json"
            if progress.exists():
                # A running job replaces this file often, so its size must come from the copy that was opened.
                with progress.open("rb") as file:
                    tar.addfile(tar.gettarinfo(arcname=progress.name, fileobj=file), file)
            outputs = self.jobs / key / "outputs"
            if outputs.exists():
                tar.add(outputs, outputs.name)

    def stop(self) -> None:
        for job in self.jobs.iterdir():
            self._stop_job(job)

    def _stop_job(self, job: Path) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        (job / "stop").touch()
        while is_locked(job / "lock"):
            if time.monotonic() > deadline:
                raise UnusableHost(f"a job on the machine did not stop within {_STOP_SECONDS} s")
            time.sleep(_TICK_SECONDS)

    def _send_heartbeat(self) -> None:
        """Tell the watchdog that the controller is alive."""
        (self.root / "heartbeat").touch()

    def _read_standard_input(self) -> Iterator[bytes]:
        """Yield standard input in chunks. A large input can take longer to arrive than the watchdog waits."""
        while chunk := sys.stdin.buffer.read(_CHUNK_BYTES):
            self._send_heartbeat()
            yield chunk

    def _extract_standard_input(self, folder: Path) -> int:
        """Extract the files of a tar stream into a folder, and return their number."""
        count = 0
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as tar:
            for member in tar:
                path = (folder / member.name).resolve()
                source = tar.extractfile(member) if member.isfile() else None
                if source is None or folder.resolve() not in path.parents:
                    raise ValueError(f"{member.name} is not a file inside the folder of the weights")
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as target:
                    while chunk := source.read(_CHUNK_BYTES):
                        target.write(chunk)
                        self._send_heartbeat()  # A whole model can take longer to arrive than the watchdog waits.
                count += 1
        while sys.stdin.buffer.read(_CHUNK_BYTES):  # The sender would get an error if the tar's padding stayed unread.
            pass
        return count

    def _install_and_check(self) -> None:
        with zipfile.ZipFile(self.kit) as archive:
            archive.extractall(self.kit_folder)
        if not self.plan["python"]:
            self._install_libraries()
        preflight = [self.python, "-P", "-m", "trainwright_fleet.preflight", json.dumps(self.plan["check"])]
        self._run_step("the preflight", preflight)

    def _install_libraries(self) -> None:
        tools = self.root / "tools"
        uv = str(tools / "bin" / "uv")
        if not importlib.util.find_spec("pip"):  # Debian and Ubuntu ship Python without it.
            uv = shutil.which("uv") or os.path.expanduser("~/.local/bin/uv")
            if not os.path.exists(uv):
                raise UnusableHost("python3 has no pip, and there is no uv: install either, or set provider.python")
        elif not os.path.exists(uv):
            install_uv = [sys.executable, "-m", "pip", "install", "--target", str(tools), self.plan["uv"]]
            self._run_step("installing uv", install_uv, _ADVICE_WITHOUT_PYPI)
        create_venv = [uv, "venv", "--allow-existing", "--python", self.plan["version"], str(self.venv)]
        self._run_step("creating a virtual environment", create_venv)
        install = [uv, "pip", "install", "--python", self.python, *self.plan["pins"]]
        if _has_driver_before_cuda_13():  # PyPI's torch needs CUDA 13. This makes uv take a build that fits the driver.
            install += ["--torch-backend", "auto"]
        self._run_step("installing libraries", install, _ADVICE_WITHOUT_PYPI)

    def _run_step(self, name: str, command: list[str], advice: str = "") -> None:
        """Run one step of the installation. Raises UnusableHost with the end of its output if it fails."""
        process = subprocess.run(
            command, cwd=self.root, env=self.variables, stdin=subprocess.DEVNULL, capture_output=True
        )
        if process.returncode:
            lines = (process.stderr or process.stdout).decode(errors="replace").strip().splitlines()
            ending = " ".join(lines[-3:])[-500:]
            raise UnusableHost(f"{name} failed: {ending}{advice}")

    def _run_in_background(self, locks: list[IO[bytes]], *arguments: str) -> None:
        """Run another command of this kit so that it outlives the connection. Without any lock, do nothing.

        The command and all of its children inherit the locks, so those are free only once they have all ended.
        """
        if not locks:
            return
        subprocess.Popen(
            [sys.executable, str(self.kit), str(self.root), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock.fileno() for lock in locks],
            start_new_session=True,
        )


def _has_driver_before_cuda_13(version_file: Path = Path("/proc/driver/nvidia/version")) -> bool:
    version = re.search(r" (\d+)\.\d+", version_file.read_text()) if version_file.exists() else None
    return version is not None and int(version[1]) < _FIRST_DRIVER_FOR_CUDA_13
