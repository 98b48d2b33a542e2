"""The kit's commands for a machine that is not ours alone, and that runs several jobs at once.

devices CPU_JOBS             Print each GPU with its memory and whether it is free. Without GPUs, print CPU_JOBS slots.
forget_failure               Let `prepare` try an installation that has failed again.
receive_bundle KEY           Store the job's bundle, which is on standard input.
launch KEY SECONDS CPU_JOBS COUNT NAME...
                             Start the job in the background on COUNT of the named devices, if that many are free.
                             Prints whether the job is now running or has ended.
follow KEY                   Print the job's state and its progress.
remove KEY                   End the job and delete its folder.

A job whose processes were ended from outside, as by a reboot, is `stopped`. Launching it again resumes it.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import subprocess
from typing import Any

from .node_daemon import NodeDaemon, UnusableHost, is_locked, try_lock

_ENDED = "ended"
"""The file that marks a job that will not be launched again. It holds the reason, if the machine is to blame."""
_MOST_LAUNCHES = 5
_MOST_USED_MIB = 1024
"""A GPU on which other programs hold more memory than this is in use. A desktop holds less."""
_QUERY_SECONDS = 60
_SIGNALS_FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGHUP, -signal.SIGINT)


class SharedHost(NodeDaemon):
    """Locks each device for one job. All homes of a user share those locks."""

    def devices(self, cpu_jobs: str) -> list[dict[str, Any]]:
        (self.root / "devices").mkdir(exist_ok=True)
        slots = [{"name": f"cpu{number}", "memory_gb": None, "free": True} for number in range(int(cpu_jobs))]
        devices: list[dict[str, Any]] = _list_gpus() if shutil.which("nvidia-smi") else slots
        for device in devices:
            device["free"] = device["free"] and not is_locked(self.root / "devices" / device["name"])
        return devices

    def forget_failure(self) -> None:
        self.failure_file.unlink(missing_ok=True)

    def receive_bundle(self, key: str) -> None:
        bundle = b"".join(self._read_standard_input())
        json.loads(bundle)  # This raises if a dropped connection cut the input short.
        draft = self.jobs / key / f"{os.getpid()}.part"
        draft.parent.mkdir(exist_ok=True)
        draft.write_bytes(bundle)
        draft.replace(draft.with_name("bundle.json"))

    def launch(self, key: str, seconds: str, cpu_jobs: str, count: str, *names: str) -> bool:
        job = self.jobs / key
        with (self.root / "launch.lock").open("ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if self.follow(key)["state"] in ("running", "ended"):
                return True
            free = [device["name"] for device in self.devices(cpu_jobs) if device["free"] and device["name"] in names]
            chosen = free[: int(count)]
            paths = [job / "lock", *(self.root / "devices" / name for name in chosen)]
            locks = [lock for lock in map(try_lock, paths) if lock]
            if len(locks) < 1 + int(count):
                return False
            with (job / "launches").open("ab") as launches:
                launches.write(b".")
                if launches.tell() > _MOST_LAUNCHES:
                    (job / _ENDED).write_text(f"the job was stopped from outside {_MOST_LAUNCHES} times")
                    return True
            self._run_in_background(locks, "run_on", key, seconds, cpu_jobs, *chosen)
            return True

    def run_on(self, key: str, seconds: str, cpu_jobs: str, *devices: str) -> None:
        if devices[0].startswith("cpu"):
            self.variables.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // int(cpu_jobs))))
        else:
            self.variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        status = self.run(key, seconds)
        if status not in _SIGNALS_FROM_OUTSIDE:
            reason = "the job ran past its time limit plus provider.overhead_minutes" if status is None else ""
            (self.jobs / key / _ENDED).write_text(reason)

    def follow(self, key: str) -> dict[str, Any]:
        job = self.jobs / key
        if not self.has_started(key):
            return {"state": "missing"}
        if progress := self.poll(key):
            return {"state": "running", "progress": progress}
        if (job / "outputs" / "result.json").exists():
            return {"state": "ended", "reason": ""}
        if (job / _ENDED).exists():
            return {"state": "ended", "reason": (job / _ENDED).read_text()}
        return {"state": "stopped" if (job / "launches").exists() else "received"}

    def remove(self, key: str) -> None:
        if (self.jobs / key).exists():
            self._stop_job(self.jobs / key)
            shutil.rmtree(self.jobs / key)


def _list_gpus() -> list[dict[str, Any]]:
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total,memory.used", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=_QUERY_SECONDS)
    except subprocess.TimeoutExpired:
        raise UnusableHost(f"nvidia-smi hung for {_QUERY_SECONDS} s") from None
    if listing.returncode:
        raise UnusableHost(f"nvidia-smi failed: {' '.join((listing.stdout + listing.stderr).split())[:300]}")
    gpus = []
    for line in listing.stdout.splitlines():
        name, total, used = (field.strip() for field in line.split(","))
        # A GPU that shares the host's memory reports "[N/A]".
        memory_gb = int(total) / 1024 if total.isdecimal() else float("inf")
        gpus.append({"name": name, "memory_gb": memory_gb, "free": not used.isdecimal() or int(used) <= _MOST_USED_MIB})
    return gpus
