"""Checks that this machine can run prime-rl and vLLM. Every failure here is an InfrastructureFault, never a job's."""

import json
import os
import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwright import InfrastructureFault, redact
from trainwright_prime_rl.failures import last_error

MIN_DRIVER_VERSION = 570
"""The first NVIDIA driver that supports CUDA 12.8, for which prime-rl's torch is built."""
MIN_COMPUTE_CAPABILITY = 8.0
"""FlashAttention and bfloat16 need an Ampere GPU or later."""

_TIMEOUT_SECONDS = 300
_CUDA_CHECK = """
import importlib.metadata, json, os, sysconfig, torch
header = os.path.join(sysconfig.get_paths()["include"], "Python.h")
assert os.path.exists(header), f"Triton compiles against {header}, which is missing: install python3-dev"
for device in range(torch.cuda.device_count() or 1):
    ones = torch.ones(64, 64, dtype=torch.bfloat16, device=f"cuda:{device}")
    assert (ones @ ones).float().mean().item() == 64, f"GPU {device} gave a wrong matrix product"
print(json.dumps({name: importlib.metadata.version(name) for name in ("vllm", "torch")}))
"""


@dataclass(frozen=True)
class Gpu:
    """A GPU as nvidia-smi lists it."""

    index: str
    uuid: str
    name: str
    driver: str
    compute_capability: str

    def matches(self, device_id: str) -> bool:
        """Return whether an entry of CUDA_VISIBLE_DEVICES, which is an index or the start of a UUID, names this GPU."""
        return device_id == self.index or (device_id.startswith("GPU-") and self.uuid.startswith(device_id))


def choose_gpus(count: int) -> list[Gpu]:
    """Return the first `count` GPUs that CUDA_VISIBLE_DEVICES allows.

    Raises InfrastructureFault on an unsupported platform, or if the GPUs are too few or too old.
    """
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise InfrastructureFault(
            "prime-rl and vLLM need Linux on x86-64. On this machine, use the torch trainer and evaluator"
        )
    visible = _visible_gpus()
    if len(visible) < count:
        requirement = "prime-rl needs 2 GPUs, one to sample and one to train" if count > 1 else "vLLM needs a GPU"
        raise InfrastructureFault(
            f"{requirement}; visible here: {len(visible)}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    chosen = visible[:count]
    for gpu in chosen:
        _check_recent_enough(gpu)
    return chosen


def _visible_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,driver_version,compute_cap", "--format=csv,noheader"]
    listing = _run_check(query, "prime-rl and vLLM need NVIDIA GPUs, and nvidia-smi could not list any")
    gpus = []
    for line in listing.splitlines():
        fields = [field.strip() for field in line.split(",")]
        if len(fields) == 5:
            gpus.append(Gpu(*fields))
    device_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device_ids is None:
        return gpus
    return [gpu for device_id in device_ids.split(",") for gpu in gpus if gpu.matches(device_id.strip())]


def _check_recent_enough(gpu: Gpu) -> None:
    major_version = int(gpu.driver.partition(".")[0])
    if major_version < MIN_DRIVER_VERSION:
        raise InfrastructureFault(
            f"the NVIDIA driver is {gpu.driver}, which is too old for prime-rl and vLLM. "
            f"Install version {MIN_DRIVER_VERSION} or later"
        )
    capability_is_known = gpu.compute_capability[:1].isdigit()
    if capability_is_known and float(gpu.compute_capability) < MIN_COMPUTE_CAPABILITY:
        raise InfrastructureFault(f"the {gpu.name} is too old: prime-rl and vLLM need an Ampere GPU or later")


def check_c_compiler() -> None:
    """Raise InfrastructureFault unless Triton will find a C compiler, with which it builds its kernels' launchers."""
    if not any(shutil.which(name) for name in (os.environ.get("CC", ""), "gcc", "clang") if name):
        raise InfrastructureFault("prime-rl and vLLM need a C compiler: install gcc, or name one in the variable CC")


def check_disk_space(path: Path, needed_gb: float, purpose: str) -> None:
    """Raise InfrastructureFault unless `needed_gb` is free at `path`, which does not have to exist yet."""
    path = path.absolute()
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    free_gb = shutil.disk_usage(existing).free / 1e9
    if free_gb < needed_gb:
        raise InfrastructureFault(
            f"{purpose} needs {needed_gb:.0f} GB of disk, and {existing} has {free_gb:.1f} GB free. "
            "Free some space there, or use another disk"
        )


def check_cuda(python: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Multiply two matrices on each GPU with the torch of `python`, and return its vLLM and torch versions."""
    printed = _run_check([python, "-P", "-c", _CUDA_CHECK], "a CUDA operation failed", environment)
    return dict(json.loads(printed.splitlines()[-1]))


def _run_check(command: Sequence[str | Path], failure: str, environment: Mapping[str, str] | None = None) -> str:
    """Run a command and return its output. If it fails, raise an InfrastructureFault that begins with `failure`."""
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=_TIMEOUT_SECONDS
        )
    except OSError as error:
        raise InfrastructureFault(f"{failure}: {command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired:
        raise InfrastructureFault(f"{failure}: {command[0]} hung for {_TIMEOUT_SECONDS} s") from None
    if result.returncode != 0:
        cause = last_error(result.stderr or result.stdout) or "no message"
        raise InfrastructureFault(f"{failure}: {redact(cause)}")
    return result.stdout
