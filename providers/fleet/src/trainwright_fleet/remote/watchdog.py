"""A pod's first process. It starts sshd with the keys that it was given, and deletes the pod once it is forgotten.

It runs from the container's start, so a pod is covered even if the controller never reaches it.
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

_SECRET = re.compile(r"^TRAINWRIGHT_|(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD)$")


def start_sshd(root: Path, plan: dict[str, Any]) -> subprocess.Popen[bytes]:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    kept = {name: value for name, value in os.environ.items() if not _SECRET.search(name)}
    files = {"host_key": plan["host_key"], "authorized_keys": plan["client_key"], "environment.json": json.dumps(kept)}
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
    return subprocess.Popen([sshd, "-D", "-e", "-f", os.devnull, "-h", str(root / "host_key"), *flags], env=kept)


def is_working(root: Path) -> bool:
    """Every job has a time limit, so this cannot stay true."""
    for path in root.glob("jobs/*/lock"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def delete_pod(requests: list[dict[str, Any]]) -> None:
    """Make each request, with $NAME taken from the pod's own environment."""
    for request in json.loads(string.Template(json.dumps(requests)).safe_substitute(os.environ)):
        body = json.dumps(request["json"]).encode() if "json" in request else None
        headers = {"Content-Type": "application/json", "User-Agent": "trainwright", **request["headers"]}
        try:
            urllib.request.urlopen(
                urllib.request.Request(request["url"], body, headers, method=request["method"]), timeout=30
            )
        except Exception as error:
            print(f"deleting this pod failed: {error}", flush=True)


def main() -> None:
    plan = json.loads(base64.b64decode(os.environ["TRAINWRIGHT_PLAN"]))
    root, hold = Path(os.environ.get("TRAINWRIGHT_POD", "/trainwright")), plan["hold_seconds"]
    try:
        start_sshd(root, plan)
    except OSError as error:  # A container that exits is restarted and billed on, so the watch must still begin.
        print(f"sshd did not start: {error}", flush=True)
    heard, beat = time.monotonic(), None
    while True:
        with contextlib.suppress(OSError):
            if is_working(root) or beat != (beat := (root / "heartbeat").stat().st_mtime):
                heard = time.monotonic()
        with contextlib.suppress(ChildProcessError):  # As the first process, it inherits every orphan.
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if time.monotonic() - heard > hold:
            delete_pod(plan["self_delete"])
        time.sleep(min(hold / 10, 30))


if __name__ == "__main__":
    main()
