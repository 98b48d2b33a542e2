"""A pod's first process. It starts sshd, and deletes the pod once the controller has been silent for too long.

The watchdog starts with the container, so it also deletes a pod that the controller never reaches.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import os
import re
import shutil
import string
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile(r"^TRAINWRIGHT_|(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD)$")
_TRIES_WITHOUT_EFFECT = 4


def start_sshd(root: Path, plan: dict[str, Any]) -> subprocess.Popen[bytes]:
    """Start sshd with the plan's keys, and save the container's variables, apart from secrets, for the jobs."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    variables = {name: value for name, value in os.environ.items() if not _SECRET_NAME.search(name)}
    files = {
        "host_key": plan["host_key"],
        "authorized_keys": plan["client_key"],
        "environment.json": json.dumps(variables),
    }
    for name, text in files.items():
        (root / name).touch(mode=0o600)
        (root / name).write_text(text)
    with contextlib.suppress(OSError):
        os.makedirs("/run/sshd", exist_ok=True)
    options = {
        "AuthorizedKeysFile": root / "authorized_keys",
        "AuthenticationMethods": "publickey",
        "PermitRootLogin": "prohibit-password",
        "StrictModes": "no",
        "PidFile": "none",
        "SetEnv": f"TRAINWRIGHT_POD={root}",
    }
    sshd = shutil.which("sshd") or "/usr/sbin/sshd"
    flags = [f"-o{name}={value}" for name, value in options.items()]
    return subprocess.Popen([sshd, "-D", "-e", "-f", os.devnull, "-h", str(root / "host_key"), *flags], env=variables)


def has_running_job(root: Path) -> bool:
    """Return whether a job holds its lock. Every job has a time limit, so a job cannot keep the pod for ever."""
    for path in root.glob("jobs/*/lock"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def delete_pod(requests: list[dict[str, Any]], earlier_tries: int) -> None:
    """Send the HTTP requests, after replacing $NAME with the pod's own environment variable of that name.

    The requests of last resort, which only stop the pod, follow if the others fail or have repeatedly had no effect.
    """
    requests = json.loads(string.Template(json.dumps(requests)).safe_substitute(os.environ))
    accepted = [send(request) for request in requests if not request.get("last_resort")]
    if earlier_tries >= _TRIES_WITHOUT_EFFECT or (earlier_tries and not any(accepted)):
        for request in requests:
            if request.get("last_resort"):
                send(request)


def send(request: dict[str, Any]) -> bool:
    """Send one request, and return whether it was accepted."""
    body = json.dumps(request["json"]).encode() if "json" in request else None
    headers = {"Content-Type": "application/json", "User-Agent": "trainwright", **request["headers"]}
    try:
        prepared = urllib.request.Request(request["url"], body, headers, method=request["method"])
        with urllib.request.urlopen(prepared, timeout=30) as response:
            errors = json.loads(response.read() or "{}").get("errors")  # GraphQL sends its errors with status 200.
    except Exception as error:
        errors = error
    if errors:
        print(f"ending this pod failed: {errors}", flush=True)
    return not errors


def reap_orphans() -> None:
    """Collect the processes that have ended. As the container's first process, the watchdog inherits every orphan."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> None:
    plan = json.loads(base64.b64decode(os.environ["TRAINWRIGHT_PLAN"]))
    root = Path(os.environ.get("TRAINWRIGHT_POD", "/trainwright"))
    hold_seconds = plan["hold_seconds"]
    try:
        start_sshd(root, plan)
    except OSError as error:  # A container that exits is restarted and still billed, so the watchdog must carry on.
        print(f"sshd did not start: {error}", flush=True)
    last_activity = time.monotonic()
    last_heartbeat = None
    tries = 0
    while True:
        with contextlib.suppress(OSError):  # There is no heartbeat file until the controller's first call.
            if has_running_job(root):
                last_activity = time.monotonic()
            else:
                heartbeat = (root / "heartbeat").stat().st_mtime
                if heartbeat != last_heartbeat:
                    last_heartbeat = heartbeat
                    last_activity = time.monotonic()
        reap_orphans()
        if time.monotonic() - last_activity > hold_seconds:
            delete_pod(plan["self_delete"], tries)
            tries += 1
        else:
            tries = 0
        time.sleep(min(hold_seconds / 10, 30))


if __name__ == "__main__":
    main()
