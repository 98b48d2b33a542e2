"""The code that runs on the cluster. It is pickled by value, so it may import only Ray and the standard library."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray

CHUNK_BYTES = 32 * 2**20
_POLL_SECONDS = 0.5


def run_job(actor: Any, folder: str, key: str, bundle: str, kit_name: str, kit: bytes, weight_files: int) -> None:
    """Install the kit on this node, run the job, and send its progress and outputs to its actor. This is the task."""
    root = Path(folder).expanduser()
    job = root / "jobs" / key
    shutil.rmtree(job, ignore_errors=True)
    job.mkdir(parents=True)
    try:
        (job / kit_name).write_bytes(kit)
        (job / "bundle.json").write_text(bundle, "utf-8")
        daemon = [sys.executable, str(job / kit_name), str(root)]
        actor.set_progress.remote({"stage": "installing"})
        installed = subprocess.run([*daemon, "install"], capture_output=True, text=True, errors="replace")
        if installed.returncode:
            raise RuntimeError(installed.stderr.strip())
        if weight_files:
            _download_weights(actor, [*daemon, "receive_weights", key, str(weight_files)])
        # The node daemon watches its standard input, so the runner ends if this process dies.
        with subprocess.Popen([*daemon, "run", key, "0"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as running:
            while running.poll() is None:
                if (job / "progress.json").exists():
                    actor.set_progress.remote(json.loads((job / "progress.json").read_bytes()))
                time.sleep(_POLL_SECONDS)
        _upload_outputs(actor, [*daemon, "pack", key])
    finally:
        shutil.rmtree(job, ignore_errors=True)


def _download_weights(actor: Any, command: list[str]) -> None:
    """Pipe the actor's tar of the weights into a command."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stdin
        offset = 0
        with contextlib.suppress(BrokenPipeError):  # The command has failed, and its standard error says why.
            while chunk := ray.get(actor.read_weights.remote(offset)):
                process.stdin.write(chunk)
                offset += len(chunk)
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


class JobActor:
    """A named actor on the head node. It owns one job's task and files, so that they outlive the controller.

    A controller of a later release may adopt the actor, so the methods that a controller calls keep their names.
    """

    def __init__(self) -> None:
        self._task: Any = None
        self._progress = {"stage": "waiting for a node"}
        self._resources: dict[str, float] = {}
        self._weights = tempfile.TemporaryFile()  # noqa: SIM115
        self._outputs = tempfile.TemporaryFile()  # noqa: SIM115

    # The methods for the controller.

    def write_weights(self, offset: int, chunk: bytes) -> None:
        """Store a part of the tar of the weights. An upload that was interrupted can start again from offset 0."""
        self._weights.seek(offset)
        self._weights.write(chunk)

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
        self._outputs.seek(offset)
        return self._outputs.read(CHUNK_BYTES)

    def end(self) -> None:
        """Cancel the task."""
        if self._task is not None:
            ray.cancel(self._task)
            ray.wait([self._task], timeout=10)

    # The methods for the task.

    def read_weights(self, offset: int) -> bytes:
        self._weights.seek(offset)
        return self._weights.read(CHUNK_BYTES)

    def set_progress(self, progress: dict[str, Any]) -> None:
        self._progress = progress

    def append_outputs(self, chunk: bytes) -> None:
        self._outputs.seek(0, os.SEEK_END)
        self._outputs.write(chunk)
