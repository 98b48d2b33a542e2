"""Decides from prime-rl's exit status and logs whether the job or the infrastructure caused a failure."""

import re
import signal
from pathlib import Path
from typing import NamedTuple

from trainwright import InfrastructureFault, JobFault

LAUNCHER_LOG = "rl.log"
_TAIL_BYTES = 256 * 1024
_ANSI_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION_LINE = re.compile(r"\b[\w.]*(?:Error|Exception): \S.*")
# torchrun and vLLM each finish with an exception of their own, which only refers to the real cause.
_WRAPPER_EXCEPTION = re.compile(r"ChildFailedError|EngineDeadError|See root cause above")
_COMPONENT_FAILED = re.compile(
    r"(Inference|Orchestrator|Trainer|Train env server)[^\n]*? failed with exit code (-?\d+)"
)
_COMPONENT_LOGS = {"train env server": "envs/train/job.log"}
_STOPPED_BY_SIGNAL = [128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)]


class _KnownFailure(NamedTuple):
    fault: type[JobFault | InfrastructureFault]
    log_pattern: str
    cause: str


# The first match wins. Memory is first, because a process that runs out of it makes its peers fail in many ways.
_KNOWN_FAILURES = (
    _KnownFailure(JobFault, r"CUDA out of memory|CUDA error: out of memory", "the settings exhausted the GPU's memory"),
    _KnownFailure(
        InfrastructureFault, r"No space left on device|Disk quota exceeded|Input/output error", "the disk failed"
    ),
    _KnownFailure(InfrastructureFault, r"[Aa]ddress already in use", "a port was taken"),
    _KnownFailure(InfrastructureFault, r"Free memory on device .* is less than", "another program holds the GPU"),
    _KnownFailure(
        InfrastructureFault,
        r"uncorrectable ECC|fallen off the bus|GPU is lost|CUDA unknown error|CUDA error: unknown error"
        r"|CUDA-capable device\(s\) is/are busy|No CUDA GPUs are available|physical GPU\(s\) are available",
        "the GPU failed",
    ),
    _KnownFailure(
        InfrastructureFault, r"driver version is insufficient|with an unsupported toolchain", "the driver is too old"
    ),
    _KnownFailure(JobFault, r"Error: \d+ consecutive empty train batches", "no rollout could be trained on"),
    _KnownFailure(
        InfrastructureFault,
        r"Received (SIGTERM|interrupt signal), terminating all",
        "prime-rl was stopped from outside",
    ),
)


class Crash(Exception):
    """A failure with no known cause. The queue retries the job, and counts a second crash as the job's fault."""


def diagnose(logs: Path, status: int | None, symptom: str = "") -> Exception:
    """Return the JobFault, InfrastructureFault or Crash that explains a failed launch, with a one-line message.

    `status` is prime-rl's exit status, or None if it is still running. `symptom` says what the caller saw go wrong,
    and becomes the message if neither the status nor the logs give a cause.
    """
    launcher_log = read_log_tail(logs / LAUNCHER_LOG)
    # The environment server's log is not searched, because it can quote text that the agent wrote.
    component_logs = [read_log_tail(logs / name) for name in ("trainer.log", "inference.log", "orchestrator.log")]
    for failure in _KNOWN_FAILURES:
        for text in (launcher_log, *component_logs):
            if match := re.search(f"(?:{failure.log_pattern})[^\n]{{0,160}}", text):
                quote = match[0].removeprefix("Error: ").strip()
                return failure.fault(f"{failure.cause}: {quote}")
    if status in _STOPPED_BY_SIGNAL:
        return InfrastructureFault(f"prime-rl was stopped from outside, with status {status}")
    if match := _COMPONENT_FAILED.search(launcher_log):
        return _component_crash(logs, component=match[1].lower(), status=match[2])
    return Crash(symptom or f"prime-rl ended with status {status}: {last_error(launcher_log) or 'no message'}")


def _component_crash(logs: Path, component: str, status: str) -> Crash:
    message = f"prime-rl's {component} ended with status {status}"
    log_name = _COMPONENT_LOGS.get(component, f"{component}.log")
    if exception := last_exception(read_log_tail(logs / log_name)):
        message += f": {exception}"
    return Crash(message)


def read_log_tail(path: Path) -> str:
    """Return the end of a log without its colour codes, or "" if the log does not exist."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return _ANSI_COLOUR.sub("", file.read().decode(errors="replace"))
    except FileNotFoundError:
        return ""


def last_exception(log_text: str) -> str:
    """Return the last exception in a log that gives a real cause, or "" if there is none."""
    exceptions = [line for line in _EXCEPTION_LINE.findall(log_text) if not _WRAPPER_EXCEPTION.search(line)]
    return _last_line(exceptions)


def last_error(log_text: str) -> str:
    """Return the last exception in a log, or its last line if it has no exception."""
    return last_exception(log_text) or _last_line(log_text.strip().splitlines())


def _last_line(lines: list[str]) -> str:
    return lines[-1].strip()[:300] if lines else ""
