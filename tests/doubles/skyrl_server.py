"""Installs and starts SkyRL's Tinker-compatible server, and reads the requests and weights that the server stored."""

import contextlib
import io
import json
import os
import signal
import sqlite3
import subprocess
import tarfile
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import load

from installing import UV, run
from lab import wait_until
from loopback import HOST, free_port

PACKAGES = ("skyrl[tinker,jax]==0.4.0", "jax==0.12.1", "flax==0.12.12", "fastapi==0.168.4", "pyrage==1.4.0")
# skyrl_main.py replaces the modules that need these packages.
EXCLUDED_PACKAGES = "torch\npeft\naccelerate\n"
BACKEND = {"max_lora_adapters": 36, "max_lora_rank": 8, "train_micro_batch_size": 1, "sample_max_num_sequences": 1}
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # Compiling takes far longer than running.
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYTHONSAFEPATH": "1",
}


def install(folder):
    """Install SkyRL in a new virtual environment, and return the path of that environment's Python."""
    # SkyRL needs Python 3.12. uv downloads it if the machine has none.
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    python = min(pyenv.glob("versions/3.12.*/bin/python"), default="3.12")
    (folder / "excluded.txt").write_text(EXCLUDED_PACKAGES)
    run(*UV, "venv", "--python", python, folder / "env")
    run(*UV, "pip", "install", "--python", folder / "env", "--excludes", folder / "excluded.txt", *PACKAGES)
    return folder / "env/bin/python"


class SkyRLServer:
    """Runs skyrl_main.py for `model`, with its database, checkpoints and log in `folder`."""

    def __init__(self, python, folder, model):
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        self._folder = folder
        command = [
            *(python, "-P", Path(__file__).with_name("skyrl_main.py"), "--port", port, "--base-model", model),
            *("--backend", "jax", "--backend-config", json.dumps(BACKEND)),
            *("--database-url", f"sqlite:///{folder}/t.db", "--checkpoints-base", folder / "checkpoints"),
        ]
        with (folder / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | ENVIRONMENT, start_new_session=True
            )

    def wait_until_ready(self):
        def healthy():
            assert self._process.poll() is None, (self._folder / "server.log").read_text()[-3000:]
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/api/v1/healthz", trust_env=False).is_success

        wait_until(healthy, 300)

    def use(self, monkeypatch):
        """Point the Tinker SDK at this server."""
        monkeypatch.setenv("TINKER_BASE_URL", self.url)
        monkeypatch.setenv("TINKER_API_KEY", "tml-dummy")

    def requests(self, kind):
        """Return the bodies of all requests of one kind, such as "sample", oldest first."""
        with contextlib.closing(sqlite3.connect(self._folder / "t.db")) as database:
            sql = "SELECT request_data FROM futures WHERE request_type = ? ORDER BY request_id"
            return [json.loads(row[0]) for row in database.execute(sql, [kind.upper()])]

    def weights(self, checkpoint):
        """Return the adapter that a checkpoint folder in the home points to, flattened into one vector."""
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
