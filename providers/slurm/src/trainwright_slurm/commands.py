"""Calls Slurm's own programs. Each call blocks, and raises InfrastructureFault if it fails."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainwright import InfrastructureFault

_CALL_SECONDS = 120
_ENDED_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)


@dataclass(frozen=True)
class BatchJob:
    """A job as `squeue` lists it."""

    id: str
    state: str
    reason: str
    """Why the job is in its state. This is empty until Slurm's scheduler has considered the job."""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES


def list_jobs() -> dict[str, BatchJob]:
    """Return this user's jobs by name. Slurm forgets a job some minutes after its end."""
    listing = _call("squeue", f"--user={os.getuid()}", "--all", "--states=all", "--noheader", "--format=%i|%T|%r|%j")
    rows = [line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3]
    jobs = [(name, BatchJob(id, state, "" if reason == "None" else reason)) for id, state, reason, name in rows]
    return dict(sorted(jobs, key=lambda entry: not entry[1].has_ended))  # Of two namesakes, the live one counts.


def submit(options: Sequence[str], script: str, environment: Mapping[str, str]) -> str:
    """Call `sbatch` with a script, and return what it prints."""
    return _call("sbatch", *options, script=script, environment=environment)


def ask_about(options: Sequence[str], environment: Mapping[str, str]) -> str:
    """Return when a job with these options would start. Raises InfrastructureFault if Slurm would refuse it."""
    empty_script = "#!/bin/sh\n"
    try:
        return submit(["--test-only", *options], empty_script, environment)
    except InfrastructureFault as error:
        if "node configuration is not available" not in str(error):
            raise
    # `--test-only` gives that answer also while the suitable nodes are down, when a real job would wait for them.
    postponed = [*options, "--parsable", "--begin=now+1hour", "--output=/dev/null"]
    job_id = submit(postponed, empty_script, environment).strip().partition(";")[0]
    _call("scancel", job_id)
    return "Slurm accepts the job, but it would have to wait for a suitable node to come back"


def cancel(job: BatchJob) -> None:
    _call("scancel", job.id)


def _call(*command: str, script: str = "", environment: Mapping[str, str] | None = None) -> str:
    # The user's own SQUEUE_ and SCANCEL_ variables would filter the jobs.
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        process = subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment or unfiltered,
            timeout=_CALL_SECONDS,
            start_new_session=True,  # Ctrl-C must not leave it open whether a job was submitted.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InfrastructureFault(f"{command[0]} failed: {error}") from error
    if process.returncode:
        messages = [line.removeprefix(f"{command[0]}: error: ").strip() for line in process.stderr.splitlines()]
        raise InfrastructureFault(f"{command[0]} failed: {'; '.join(filter(None, messages))[:400]}")
    return process.stdout or process.stderr
