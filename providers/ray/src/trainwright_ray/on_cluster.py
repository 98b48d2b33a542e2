"""The code that runs on the cluster. It is pickled by value, so it may import only Ray and the standard library."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ray

CHUNK_BYTES = 32 * 2**20
_POLL_SECONDS = 0.5
_CHECKPOINT = "checkpoints/checkpoint.tar"
_CHECKPOINT_CALL_SECONDS = 120


def run_job(actor: Any, folder: str, key: str, kit_name: str, kit: bytes, weight_files: int, resumes: bool) -> None:
    """Install the kit on this node, run the job, and send its progress and outputs to its actor. This is the task."""
    root = Path(folder).expanduser()
    job = root / "jobs" / key
    shutil.rmtree(job, ignore_errors=True)
    job.mkdir(parents=True)
    try:
        (job / kit_name).write_bytes(kit)
        _download_file(actor, "bundle", job / "bundle.json")
        daemon = [sys.executable, str(job / kit_name), str(root)]
        actor.set_progress.remote({"stage": "preparing the node"})
        installed = subprocess.run([*daemon, "install"], capture_output=True, text=True, errors="replace")
        if installed.returncode:
            raise RuntimeError(installed.stderr.strip())
        if weight_files:
            _download_weights(actor, [*daemon, "receive_weights", key, str(weight_files)])
        if resumes:
            with contextlib.suppress(Exception):  # Without its checkpoint, the job trains from the beginning.
                _download_file(actor, "checkpoint", job / _CHECKPOINT)
        uploaded = _time_of_checkpoint(job)
        # The node daemon watches its standard input, so the runner ends if this process dies.
        with subprocess.Popen([*daemon, "run", key, "0"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as running:
            while running.poll() is None:
                if (job / "progress.json").exists():
                    actor.set_progress.remote(json.loads((job / "progress.json").read_bytes()))
                uploaded = _upload_new_checkpoint(actor, job, uploaded)
                time.sleep(_POLL_SECONDS)
        _upload_new_checkpoint(actor, job, uploaded)
        _upload_outputs(actor, [*daemon, "pack", key])
    finally:
        shutil.rmtree(job, ignore_errors=True)


def _chunks_of_input(actor: Any, name: str) -> Iterator[bytes]:
    offset = 0
    while chunk := ray.get(actor.read_input.remote(name, offset)):
        yield chunk
        offset += len(chunk)


def _download_file(actor: Any, name: str, path: Path) -> None:
    """Write one of the actor's inputs to a file, which exists only if all of it arrived."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".part")
    try:
        with draft.open("wb") as file:
            file.writelines(_chunks_of_input(actor, name))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _time_of_checkpoint(job: Path) -> int | None:
    """Return when the job's checkpoint was written, or None if it has none or has finished training."""
    with contextlib.suppress(OSError):
        if not (job / "trained.json").exists():
            return (job / _CHECKPOINT).stat().st_mtime_ns
    return None


def _upload_new_checkpoint(actor: Any, job: Path, uploaded: int | None) -> int | None:
    """Send the job's checkpoint to the actor unless its time is `uploaded`, and return its time.

    An upload that fails is not repeated, because the actor keeps the previous checkpoint and another will follow.
    """
    modified = _time_of_checkpoint(job)
    if modified not in (None, uploaded):
        with contextlib.suppress(Exception), (job / _CHECKPOINT).open("rb") as file:
            offset = 0
            while chunk := file.read(CHUNK_BYTES):
                ray.get(actor.write_checkpoint.remote(offset, chunk), timeout=_CHECKPOINT_CALL_SECONDS)
                offset += len(chunk)
            ray.get(actor.finish_checkpoint.remote(), timeout=_CHECKPOINT_CALL_SECONDS)
    return modified


def _download_weights(actor: Any, command: list[str]) -> None:
    """Pipe the actor's tar of the weights into a command."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # The command has failed, and its standard error says why.
            process.stdin.writelines(_chunks_of_input(actor, "weights"))
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"the weights could not be unpacked: {errors.decode(errors='replace')[-300:]}")


def _upload_outputs(actor: Any, command: list[str]) -> None:
    """Send the tar that a command writes to the actor."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        while chunk := process.stdout.read(CHUNK_BYTES):
            ray.get(actor.append_outputs.remote(chunk))
    if process.returncode:
        raise RuntimeError("the job's outputs could not be packed")


def _new_file() -> IO[bytes]:
    return tempfile.TemporaryFile()


def _read_at(file: IO[bytes], offset: int) -> bytes:
    file.seek(offset)
    return file.read(CHUNK_BYTES)


def _write_at(file: IO[bytes], offset: int, chunk: bytes) -> None:
    file.seek(offset)
    file.write(chunk)
    file.flush()  # If the disk is full, this call must be the one that fails.


class JobActor:
    """A named actor on the head node. It owns one job's task and files, so that they outlive the controller.

    A controller of a later release may adopt the actor, so the methods that a controller calls keep their names.
    """

    def __init__(self) -> None:
        self._task: Any = None
        self._progress = {"stage": "waiting for a node"}
        self._resources: dict[str, float] = {}
        self._inputs: dict[str, IO[bytes]] = {}
        self._outputs = _new_file()
        # A temporary file is deleted when the last of these three attributes lets go of it.
        self._arriving_checkpoint = self._latest_checkpoint = self._open_checkpoint = _new_file()
        self._latest_number = self._open_number = 0

    # The methods for the controller.

    def write_input(self, name: str, offset: int, chunk: bytes) -> None:
        """Store a part of the "bundle", "weights" or "checkpoint". An interrupted upload can start again from 0."""
        if offset == 0:
            self._inputs[name] = _new_file()
        _write_at(self._inputs[name], offset, chunk)

    def open_checkpoint(self) -> tuple[int, int]:
        """Return the latest checkpoint's number, or 0, and its size. It stays readable when a newer one arrives."""
        self._open_checkpoint, self._open_number = self._latest_checkpoint, self._latest_number
        return self._open_number, self._open_checkpoint.seek(0, os.SEEK_END)

    def read_checkpoint(self, number: int, offset: int) -> bytes:
        """Return a part of the checkpoint that was opened, or nothing if another has been opened since."""
        return _read_at(self._open_checkpoint, offset) if number == self._open_number else b""

    def launch(self, resources: dict[str, float], *arguments: Any) -> None:
        """Start `run_job` with these arguments, unless it has been started."""
        if self._task is not None:
            return
        self._resources = resources
        custom = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
        function: Any = ray.remote(run_job)
        # Ray must not retry the task, because Trainwright's queue decides whether a job is tried again.
        task = function.options(num_cpus=resources["CPU"], num_gpus=resources["GPU"], resources=custom, max_retries=0)
        self._task = task.remote(ray.get_runtime_context().current_actor, *arguments)

    def state(self) -> tuple[dict[str, Any] | None, dict[str, float]]:
        """Return the job's progress, or None once it has ended, and its resources, which are empty until `launch`."""
        has_ended = self._task is not None and bool(ray.wait([self._task], timeout=0)[0])
        progress = None if has_ended else self._progress
        return progress, self._resources

    def error(self) -> str | None:
        """Return why the task failed, or None if it succeeded."""
        try:
            ray.get(self._task)
        except Exception as error:
            cause = getattr(error, "cause", error)
            return f"{type(cause).__name__}: {' '.join(str(cause).split())[:500]}"
        return None

    def read(self, offset: int) -> bytes:
        """Return a part of the tar of the outputs."""
        return _read_at(self._outputs, offset)

    def end(self) -> None:
        """Cancel the task."""
        if self._task is not None:
            ray.cancel(self._task)
            ray.wait([self._task], timeout=10)

    # The methods for the task.

    def read_input(self, name: str, offset: int) -> bytes:
        return _read_at(self._inputs[name], offset)

    def write_checkpoint(self, offset: int, chunk: bytes) -> None:
        if offset == 0:
            self._arriving_checkpoint = _new_file()
        _write_at(self._arriving_checkpoint, offset, chunk)

    def finish_checkpoint(self) -> None:
        self._latest_checkpoint = self._arriving_checkpoint
        self._latest_number += 1

    def set_progress(self, progress: dict[str, Any]) -> None:
        self._progress = progress

    def append_outputs(self, chunk: bytes) -> None:
        self._outputs.seek(0, os.SEEK_END)
        self._outputs.write(chunk)
