"""Assigns jobs to free slots, and starts, polls and cancels their runner processes."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil
from pydantic import Field

from trainwright import (
    Bundle,
    Check,
    Fault,
    Handle,
    InfrastructureFault,
    JobFolder,
    Progress,
    Provider,
    Result,
    Table,
    get_logger,
)
from trainwright_local.devices import Slot, gpu_slots, usable_cores
from trainwright_local.locks import is_locked, try_lock
from trainwright_local.runner import Runner

_POLL_SECONDS = 0.05
_MAX_POLLS_AFTER_KILL = 200
_INTERRUPTED_EXIT_CODES = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
"""The exit codes of a runner that a person or the system stopped, which is not the job's fault."""


class LocalProvider(Provider):
    """Runs jobs in subprocesses.

    If the controller is killed, its job keeps running, and the result waits on disk for the next controller.
    """

    name = "local"
    evaluates_after_training = False
    transfers_weights = True

    class Config(Table):
        cpu_jobs: int = Field(default=1, ge=1, le=256)
        """How many jobs run at once on a machine without an NVIDIA GPU.

        The cores that the affinity and the container allow are divided between them.
        """
        warm: bool = True
        """Whether to keep the subprocess, with up to two base models loaded, for the next `torch` job."""

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config, folder)
        self._runners_by_job: dict[str, Runner] = {}
        self._runners_by_slots: dict[tuple[Slot, ...], Runner] = {}
        self._suspended: set[int] = set()
        """The suspended runners that the user has been told about."""

    @functools.cached_property
    def _slots(self) -> list[Slot]:
        return gpu_slots() or [Slot(f"cpu{number}") for number in range(self.config.cpu_jobs)]

    def capacity(self) -> int:
        return len(self._slots)

    async def start(self, bundle: Bundle, key: str) -> Handle:
        """Wait for free slots and start the job, unless it is already running or finished.

        Raises InfrastructureFault if this machine has too few GPUs with enough memory.
        """
        suitable, count = self._slots_for(bundle)
        job = self._job_folder(key)
        self.folder.mkdir(parents=True, exist_ok=True)
        while not self._is_running(job) and not job.result.exists():
            if self._try_start(bundle, key, suitable, count):
                break
            for pid_file in self.folder.glob("*/pid"):  # One of these jobs holds the slot that this job waits for.
                self._warn_if_suspended(JobFolder(pid_file.parent))
            await asyncio.sleep(_POLL_SECONDS)
        return {"key": key}

    async def poll(self, handle: Handle) -> Progress | None:
        job = self._job_folder(handle["key"])
        if not self._is_running(job):
            return None
        self._warn_if_suspended(job)
        return job.read_progress()

    async def collect(self, handle: Handle, folder: Path) -> Result:
        job = self._job_folder(handle["key"])
        result = job.collect(folder)
        (job.path / "collected").touch()
        runner = self._runners_by_job.get(handle["key"])
        if runner and not job.result.exists():
            exit_code = runner.process.wait()
            if exit_code in _INTERRUPTED_EXIT_CODES:
                message = f"the job's process was ended by {signal.Signals(-exit_code).name}"
                return Result(fault=Fault(kind="infrastructure", message=message))
        return result

    async def cancel(self, handle: Handle) -> None:
        job = self._job_folder(handle["key"])
        if self._is_running(job):  # Otherwise the recorded pid may belong to another process by now.
            await self._kill(job)
        if runner := self._runners_by_job.pop(handle["key"], None):
            runner.process.poll()  # This reaps the process if it has exited.
        # Finished training is kept until it is collected, so that the same job can resume from it.
        has_finished_training = job.trained.exists() or job.result.exists()
        if (job.path / "collected").exists() or not has_finished_training:
            shutil.rmtree(job.path, ignore_errors=True)

    async def recover(self) -> Mapping[str, Handle]:
        return {path.name: {"key": path.name} for path in self.folder.glob("*") if path.is_dir()}

    async def close(self) -> None:
        self._close_runners(self._slots)

    async def diagnose(self, bundles: Sequence[Bundle], *, quick: bool) -> Sequence[Check]:
        fewest = min(len(suitable) // count for suitable, count in map(self._slots_for, bundles))
        devices = "its GPUs" if self._slots[0].gpu else "the CPU"
        return [Check("devices", True, f"this machine runs {fewest} of the largest jobs at once, on {devices}")]

    def _slots_for(self, bundle: Bundle) -> tuple[list[Slot], int]:
        """Return the slots that suit a job, and how many it takes. Raises InfrastructureFault if they are too few."""
        needed_gb = bundle.least_gpu_memory_gb
        count = bundle.gpus if self._slots[0].gpu else 1
        suitable = [slot for slot in self._slots if slot.fits(needed_gb)]
        if len(suitable) < count:
            wanted = "a GPU" if count == 1 else f"{count} GPUs"
            if needed_gb:
                wanted += f" with {needed_gb:g} GB"
            raise InfrastructureFault(
                f"{bundle.task.name} needs {wanted}, and this machine has {len(suitable)}: "
                "check CUDA_VISIBLE_DEVICES, or choose another provider"
            )
        return suitable, count

    def _try_start(self, bundle: Bundle, key: str, slots: Sequence[Slot], count: int) -> bool:
        """Start the job if `count` of these slots are free, and return whether it started.

        A job takes all of its slots or none, so two jobs never each hold a slot that the other is waiting for.
        """
        with contextlib.ExitStack() as stack:
            slot_locks: dict[Slot, IO[bytes]] = {}
            for slot in slots:
                if lock := try_lock(self.folder / f"{slot.name}.lock"):
                    slot_locks[slot] = stack.enter_context(lock)
                if len(slot_locks) == count:
                    return self._launch(bundle, key, slot_locks)
        return False

    def _launch(self, bundle: Bundle, key: str, slot_locks: Mapping[Slot, IO[bytes]]) -> bool:
        """Hand the job and its locks to a runner. Return False if another process holds the job's lock."""
        job = self._job_folder(key)
        job.path.mkdir(exist_ok=True)
        self._runners_by_job.pop(key, None)
        job_lock = try_lock(job.path / "lock")
        if job_lock is None:
            return False
        slots = tuple(slot_locks)
        locks = [*slot_locks.values(), job_lock]
        with job_lock:
            job.prepare(bundle)
            if bundle.checkpoint_folder:  # The checkpoint must outlive this folder, which is deleted on cancellation.
                bundle.checkpoint_folder.mkdir(parents=True, exist_ok=True)
                job.checkpoints.unlink(missing_ok=True)
                job.checkpoints.symlink_to(bundle.checkpoint_folder.absolute())
            with job.log.open("ab") as log:
                runner = self._runners_by_slots.get(slots)
                if runner is None or not runner.send_job(job.path, log, locks):
                    self._close_runners(slots)
                    runner = Runner(self._runner_environment(slots), log)
                    self._runners_by_slots[slots] = runner
                    runner.send_job(job.path, log, locks)
            self._runners_by_job[key] = runner
            (job.path / "pid").write_text(str(runner.process.pid))
        if not self.config.warm:
            self._close_runners(slots)
        return True

    def _runner_environment(self, slots: Sequence[Slot]) -> dict[str, str]:
        environment = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
        if gpus := [slot.gpu for slot in slots if slot.gpu]:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        elif len(self._slots) > 1:
            threads_per_job = max(1, usable_cores() // len(self._slots))
            environment.setdefault("OMP_NUM_THREADS", str(threads_per_job))
        return environment

    def _close_runners(self, slots: Sequence[Slot]) -> None:
        """Close every runner that uses any of these slots."""
        for runner_slots in list(self._runners_by_slots):
            if set(runner_slots) & set(slots):
                self._runners_by_slots.pop(runner_slots).close()

    async def _kill(self, job: JobFolder) -> None:
        """Kill the job's process group, and wait a limited time for its lock to be released."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int((job.path / "pid").read_text()), signal.SIGKILL)
        for _ in range(_MAX_POLLS_AFTER_KILL):
            if not self._is_running(job):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _warn_if_suspended(self, job: JobFolder) -> None:
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            pid = int((job.path / "pid").read_text())
            if pid not in self._suspended and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                self._suspended.add(pid)
                cause = (
                    f"the process {pid} runs a job, and is suspended. Continue it with `kill -CONT {pid}`, or end it"
                )
                get_logger("local").warning("waiting", cause=cause)

    def _is_running(self, job: JobFolder) -> bool:
        return is_locked(job.path / "lock", probe_lock=self.folder / "probe.lock")

    def _job_folder(self, key: str) -> JobFolder:
        return JobFolder(self.folder / key)
