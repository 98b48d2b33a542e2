"""Starts tinker_serve.py, and reads what it was asked and what it saved."""

import contextlib
import io
import json
import os
import signal
import socket
import sqlite3
import subprocess
import tarfile
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import load

from installing import UV, run
from lab import wait_until

# peft and torch are replaced in tinker_serve.py.
PACKAGES = ("skyrl[tinker,jax]==0.4.0", "jax==0.12.1", "flax==0.12.12", "fastapi==0.168.4", "pyrage==1.4.0")
LEFT_OUT = "torch\npeft\naccelerate\n"
BACKEND = {"max_lora_adapters": 24, "max_lora_rank": 8, "train_micro_batch_size": 1, "sample_max_num_sequences": 1}


def install(folder):
    """SkyRL needs Python 3.12, which uv downloads where the machine has none."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    python = next(iter(sorted(pyenv.glob("versions/3.12.*/bin/python"))), "3.12")
    (folder / "left_out.txt").write_text(LEFT_OUT)
    run(*UV, "venv", "--python", python, folder / "env")
    run(*UV, "pip", "install", "--python", folder / "env", "--excludes", folder / "left_out.txt", *PACKAGES)
    return folder / "env/bin/python"


class TinkerServer:
    def __init__(self, python, folder, model):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._folder = f"http://127.0.0.1:{port}", folder
        command = [
            *(python, "-P", Path(__file__).with_name("tinker_serve.py"), "--port", port, "--base-model", model),
            *("--backend", "jax", "--backend-config", json.dumps(BACKEND)),
            *("--database-url", f"sqlite:///{folder}/t.db", "--checkpoints-base", folder / "checkpoints"),
        ]
        quiet = {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true", "PYTHONSAFEPATH": "1"}
        quiet["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling takes far longer than running.
        with (folder / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | quiet, start_new_session=True
            )

    def wait(self):
        def healthy():
            assert self._process.poll() is None, (self._folder / "server.log").read_text()[-3000:]
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/api/v1/healthz", trust_env=False).is_success

        wait_until(healthy, 300)

    def use(self, monkeypatch):
        monkeypatch.setenv("TINKER_BASE_URL", self.url)
        monkeypatch.setenv("TINKER_API_KEY", "tml-dummy")

    def requests(self, kind):
        """The bodies of all requests of a kind, oldest first."""
        with contextlib.closing(sqlite3.connect(self._folder / "t.db")) as database:
            sql = "SELECT request_data FROM futures WHERE request_type = ? ORDER BY request_id"
            return [json.loads(row[0]) for row in database.execute(sql, [kind.upper()])]

    def weights(self, checkpoint):
        """The adapter behind a checkpoint's folder in the home, as one vector."""
        path = json.loads(Path(checkpoint, "tinker.json").read_text())["sampler_path"]
        model, *_, name = path.removeprefix("tinker://").split("/")
        stored = (self._folder / "checkpoints" / model / "sampler_weights" / f"{name}.tar.gz").read_bytes()
        with tarfile.open(fileobj=io.BytesIO(stored)) as archive:
            (member,) = (member for member in archive if member.name.endswith(".safetensors"))
            tensors = load(archive.extractfile(member).read())
        return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
