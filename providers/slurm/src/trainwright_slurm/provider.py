"""The provider, which keeps each job's folder in the home, where the compute nodes can read and write it."""

import asyncio
import contextlib
import functools
import math
import re
import secrets
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock

from trainwright import (
    Bundle,
    Check,
    ConfigError,
    Fault,
    Handle,
    InfrastructureFault,
    JobFolder,
    Progress,
    Provider,
    Result,
    Table,
    get_logger,
    write_atomically,
)
from trainwright_slurm import batch_script, commands
from trainwright_slurm.batch_script import EXIT_STATUS, STARTED
from trainwright_slurm.commands import BatchJob
from trainwright_slurm.config import SlurmConfig

_SUBMITTED = "submitted"
_FINAL_STATE = "final_state"
_FILE_SYSTEM_DELAY_SECONDS = 90
"""How long a network file system may take to show the files that a compute node has written."""
_CANCEL_SECONDS = 90
_STATUSES_AFTER_A_SIGNAL = tuple(str(128 + number) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT))
_ENDINGS = {
    "PREEMPTED": "Slurm preempted the job",
    "NODE_FAIL": "the job's node failed",
    "BOOT_FAIL": "the job's node did not boot",
    "CANCELLED": "the job was cancelled or preempted in Slurm",
    "TIMEOUT": "the job reached Slurm's time limit: raise provider.overhead_minutes or provider.time_limit_minutes",
    "OUT_OF_MEMORY": "the job used more memory than Slurm had given it: raise provider.memory_gb",
}
_NEVER_STARTS = ("PartitionConfig", "PartitionTimeLimit", "PartitionNodeLimit", "Invalid", "PerJob", "BadConstraints")
_TEMPORARY_REFUSAL = re.compile("Unable to contact|timed out|temporarily|MaxSubmit")

log = get_logger("slurm")


class SlurmProvider(Provider):
    """Submits one batch job for each request. A job is named after its key, so it is never submitted twice."""

    name = "slurm"
    Config = SlurmConfig
    config: SlurmConfig
    evaluates_after_training = False
    transfers_weights = True

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config, folder)
        self._listing: dict[str, BatchJob] = {}
        self._listing_error: InfrastructureFault | None = None
        self._listed_at = -math.inf
        self._listing_lock = asyncio.Lock()
        self._ended_at: dict[str, float] = {}

    def capacity(self) -> int:
        if not shutil.which("sbatch"):
            raise ConfigError("the slurm provider needs `sbatch`: run Trainwright on one of the cluster's login nodes")
        return self.config.max_jobs

    async def start(self, bundle: Bundle, key: str) -> Handle:
        """Submit the job, unless that has been done. This waits while Slurm is down or takes no more jobs."""
        has_warned = False
        while True:
            try:
                await self._submit_or_withdraw(bundle, key)
                break
            except InfrastructureFault as error:
                if not _TEMPORARY_REFUSAL.search(str(error)):
                    raise
                if not has_warned:
                    log.warning("a job is waiting to be submitted", cause=str(error))
                    has_warned = True
                await asyncio.sleep(self.config.poll_seconds)
        async with self._listing_lock:
            self._listed_at = -math.inf  # An earlier listing lacks the job.
        return {"key": key}

    async def poll(self, handle: Handle) -> Progress | None:
        key, job = handle["key"], self._job_folder(handle["key"])
        if _has_succeeded(job) or (job.path / _FINAL_STATE).exists() or not job.path.exists():
            return None
        await self._refresh_listing()
        if self._listing_error:  # Jobs go on while Slurm's controller is down.
            return job.read_progress().model_copy(update={"warning": f"Slurm does not answer: {self._listing_error}"})
        listed = self._listing.get(self._job_name(key))
        if listed and listed.state == "PENDING":
            is_stuck = any(word in listed.reason for word in _NEVER_STARTS)
            warning = f"Slurm may never start its job {listed.id}: {listed.reason}" if is_stuck else None
            reason = f" ({listed.reason})" if listed.reason else ""
            return Progress(stage=f"waiting in Slurm's queue{reason}", warning=warning)
        if (listed and not listed.has_ended) or self._files_may_be_on_their_way(key, listed):
            return job.read_progress()
        write_atomically(job.path / _FINAL_STATE, listed.state if listed else "")
        return None

    async def collect(self, handle: Handle, folder: Path) -> Result:
        job = self._job_folder(handle["key"])
        result = job.collect(folder)
        (job.path / "collected").touch()
        reason = None if _has_succeeded(job) else _why_the_cluster_ended(job)
        return Result(fault=Fault(kind="infrastructure", message=reason)) if reason else result

    async def cancel(self, handle: Handle) -> None:
        await asyncio.to_thread(self._cancel, handle["key"])

    async def recover(self) -> Mapping[str, Handle]:
        return {path.name: {"key": path.name} for path in (self.folder / "jobs").glob("*")}

    async def diagnose(self, bundles: Sequence[Bundle], *, quick: bool) -> Sequence[Check]:
        longest = max(bundles, key=lambda bundle: bundle.task.limits.train_seconds)
        options = batch_script.resource_options(longest, self.config)
        try:
            answer = await asyncio.to_thread(commands.ask_about, options, batch_script.environment(self.config))
        except InfrastructureFault as error:
            advice = "Check provider.partition, account, gpus, gpu_type, cpus and memory_gb against `sinfo`"
            return [Check("slurm", False, f"{error}. {advice}")]
        memory = f"Slurm does not say how large its GPUs are, and a job needs {longest.least_gpu_memory_gb:.0f} GB"
        return [Check("slurm", True, f"{answer.strip()}. {memory}")]

    async def _submit_or_withdraw(self, bundle: Bundle, key: str) -> None:
        submitting = asyncio.ensure_future(asyncio.to_thread(self._submit_once, bundle, key))
        try:
            await asyncio.shield(submitting)
        except asyncio.CancelledError:  # A thread cannot be stopped, and the worker has no handle for its job.
            with contextlib.suppress(InfrastructureFault):
                if await submitting:
                    await self.cancel({"key": key})
            raise

    def _submit_once(self, bundle: Bundle, key: str) -> bool:
        """Return whether this call submitted the job."""
        job, name = self._job_folder(key), self._job_name(key)
        with self._submission_lock():
            if (job.path / _SUBMITTED).exists() or job.result.exists():
                return False
            # If the folder exists, a controller may have been killed just after it had submitted the job.
            was_submitted = job.path.exists() and (name in commands.list_jobs() or (job.path / STARTED).exists())
            if not was_submitted:
                job.prepare(bundle)
                if bundle.checkpoint_folder:  # The checkpoint must outlive the job's folder.
                    bundle.checkpoint_folder.mkdir(parents=True, exist_ok=True)
                    job.checkpoints.unlink(missing_ok=True)
                    job.checkpoints.symlink_to(bundle.checkpoint_folder.absolute())
                # Trainwright's own queue decides whether a job is tried again.
                own = [f"--job-name={name}", "--no-requeue", "--output=/dev/null", "--export=ALL"]
                options = [*batch_script.resource_options(bundle, self.config), *own]
                commands.submit(options, batch_script.script(job, self.config), batch_script.environment(self.config))
            (job.path / _SUBMITTED).touch()
            return not was_submitted

    def _cancel(self, key: str) -> None:
        job, name = self._job_folder(key), self._job_name(key)
        with self._submission_lock():  # A submission that is under way must have reached the queue.
            if not job.path.exists():
                return
            listed = commands.list_jobs().get(name)
        deadline = time.monotonic() + _CANCEL_SECONDS
        if listed and not listed.has_ended:
            if not job.result.exists():
                commands.cancel(listed)
            while (listed := commands.list_jobs().get(name)) and not listed.has_ended:
                if time.monotonic() > deadline:
                    commands.cancel(listed)
                    raise InfrastructureFault(f"Slurm's job {listed.id} has not ended yet")
                time.sleep(min(self.config.poll_seconds, 2))
        # Finished training is kept until it is collected, so that the same job can resume from it.
        if (job.path / "collected").exists() or not _has_succeeded(job):
            shutil.rmtree(job.path, ignore_errors=True)

    async def _refresh_listing(self) -> None:
        async with self._listing_lock:
            if time.monotonic() - self._listed_at < self.config.poll_seconds:
                return
            try:
                self._listing, self._listing_error = await asyncio.to_thread(commands.list_jobs), None
            except InfrastructureFault as error:
                self._listing_error = error
            self._listed_at = time.monotonic()

    def _files_may_be_on_their_way(self, key: str, listed: BatchJob | None) -> bool:
        """Return whether to wait for the last file of a job that Slurm says has ended normally."""
        if not listed or listed.state != "COMPLETED":
            return False
        if EXIT_STATUS in [path.name for path in self._job_folder(key).path.iterdir()]:  # A listing renews NFS's cache.
            return False
        return time.monotonic() - self._ended_at.setdefault(key, time.monotonic()) < _FILE_SYSTEM_DELAY_SECONDS

    def _submission_lock(self) -> filelock.FileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.folder / "submission.lock")

    def _job_folder(self, key: str) -> JobFolder:
        return JobFolder(self.folder / "jobs" / key)

    def _job_name(self, key: str) -> str:
        return f"{self._home_id}-{key}"

    @functools.cached_property
    def _home_id(self) -> str:
        """A random name that tells this home's jobs from those of the user's other homes."""
        with self._submission_lock():
            if not any(self.folder.glob("trainwright-*")):
                write_atomically(self.folder / f"trainwright-{secrets.token_hex(4)}", "")
        return min(self.folder.glob("trainwright-*")).name


def _has_succeeded(job: JobFolder) -> bool:
    """A result with a fault is not final, because Slurm may have caused that fault by ending one of the processes."""
    return job.result.exists() and Result.model_validate_json(job.result.read_bytes()).fault is None


def _why_the_cluster_ended(job: JobFolder) -> str | None:
    """Return why a job has not succeeded, or None if the cluster had no part in that."""
    state = status = ""
    with contextlib.suppress(FileNotFoundError):
        state = (job.path / _FINAL_STATE).read_text()
        status = (job.path / EXIT_STATUS).read_text().strip()
    if state in _ENDINGS:
        return _ENDINGS[state]
    if not (job.path / STARTED).exists():
        return f"the job never started in {job.path}: check that the compute nodes share this folder"
    if not job.progress.exists():
        last_lines = " ".join(job.log.read_text(errors="replace").split("\n")[-3:]).strip()
        return f"Trainwright did not start on the node: check provider.python and provider.setup. {last_lines[-300:]}"
    if not status or status in _STATUSES_AFTER_A_SIGNAL:
        return "the job was stopped from outside, as by preemption or the failure of its node"
    return None
