"""Installs a pinned commit of prime-rl, in a Python environment built from its lock file, which includes vLLM."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock
import uv

from trainwright import InfrastructureFault, redact
from trainwright_prime_rl.preflight import Gpu, check_c_compiler, check_cuda, check_disk_space, choose_gpus
from trainwright_prime_rl.processes import ProcessTree

RELEASE = "v0.8.0"
COMMIT = "60bc29547a8824ad1de7b9af8d265e2b27b2a72d"
GITHUB = "https://github.com/"
FOLDER_VARIABLE = "PRIME_RL_STACK"
"""The environment variable that overrides where prime-rl is installed."""
INSTALLED_MARKER = ".venv/installed-commit"
"""The file that holds the installed commit. It is written last, so it shows that the installation is complete."""

_OWNERSHIP_MARKER = ".trainwright"
_INSTALL_GB = 40
_STEP_TIMEOUT_SECONDS = 3600
_NO_TELEMETRY = {
    "WANDB_MODE": "disabled",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_WITHOUT_NVCC = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_V2_MODEL_RUNNER": "0", "VLLM_USE_DEEP_GEMM": "0"}
"""These parts of vLLM compile CUDA code when they start, and most machines have no compiler for that."""
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "VLLM_API_KEY")


@dataclass(frozen=True)
class Installation:
    """An installation of prime-rl and vLLM that has passed a test on `gpus`."""

    bin_folder: Path
    """The folder that holds the programs `rl`, `vllm` and `python`."""
    gpus: list[Gpu]
    environment: Mapping[str, str]
    """The environment variables with which to run those programs."""
    library_versions: Mapping[str, str]

    @property
    def hardware(self) -> str:
        """The GPU model and library versions. Each can change an evaluation's rounding, and so a greedy reply."""
        libraries = [f"{name} {version}" for name, version in self.library_versions.items()]
        return ", ".join([self.gpus[0].name, *libraries])

    def describe(self) -> str:
        """Return the line that `trainwright setup` prints."""
        gpu_names = " and ".join(gpu.name for gpu in self.gpus)
        folder = self.bin_folder.parents[1]
        return f"prime-rl {RELEASE} in {folder} works on {gpu_names}, driver {self.gpus[0].driver}"


def install_folder() -> Path:
    """Return the folder that PRIME_RL_STACK names, or else the default folder in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    default = cache / "trainwright" / f"prime-rl-{RELEASE}"
    return Path(os.environ.get(FOLDER_VARIABLE) or default).expanduser().absolute()


def prepare_installation(gpu_count: int) -> Installation:
    """Check the machine, install prime-rl if it is missing, and test it on `gpu_count` GPUs.

    Raises InfrastructureFault if any of these steps fails.
    """
    gpus = choose_gpus(gpu_count)
    check_c_compiler()
    folder = install_folder()
    install(folder)
    bin_folder = folder / ".venv" / "bin"
    environment = _program_environment(bin_folder, gpus)
    library_versions = check_cuda(bin_folder / "python", environment)
    return Installation(bin_folder, gpus, environment, library_versions)


def _program_environment(bin_folder: Path, gpus: list[Gpu]) -> dict[str, str]:
    # prime-rl and vLLM need no secrets, and a variable that they are given can end up in their logs.
    without_secrets = {name: value for name, value in _inherited_environment().items() if redact(value) == value}
    return {
        **without_secrets,
        **_NO_TELEMETRY,
        **_WITHOUT_NVCC,
        "PATH": os.pathsep.join([str(bin_folder), os.environ.get("PATH", os.defpath)]),
        # prime-rl accepts only GPU indices, and nvidia-smi numbers the GPUs in PCI bus order.
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.index for gpu in gpus),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def install(folder: Path) -> None:
    """Install prime-rl in `folder`, or return at once if it is already installed there.

    Every step is safe to repeat, so calling this again resumes an interrupted installation.
    Raises InfrastructureFault if the folder holds unrelated files, the disk is too full, or a step fails.
    """
    if _is_installed(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_name(f"{folder.name}.lock")):
        # Another process may have finished the installation while this one waited for the lock.
        if _is_installed(folder):
            return
        _claim_folder(folder)
        print(f"installing prime-rl {RELEASE} in {folder}", file=sys.stderr, flush=True)
        # prime-rl's submodules have SSH addresses, which need a GitHub account, so git fetches them over HTTPS.
        git = ["git", "-c", f"url.{GITHUB}.insteadOf=git@github.com:"]
        for command in (
            [*git, "init", "--quiet"],
            [*git, "fetch", "--depth", "1", f"{GITHUB}PrimeIntellect-ai/prime-rl.git", COMMIT],
            [*git, "checkout", "--quiet", "--force", COMMIT],
            [*git, "submodule", "update", "--init", "--recursive", "--force"],
            [uv.find_uv_bin(), "sync", "--frozen", "--all-extras"],
        ):
            _run_install_step(command, folder)
        (folder / INSTALLED_MARKER).write_text(COMMIT)


def _is_installed(folder: Path) -> bool:
    marker = folder / INSTALLED_MARKER
    return marker.is_file() and marker.read_text() == COMMIT


def _claim_folder(folder: Path) -> None:
    """Mark a new or empty folder as Trainwright's, so that an installation never overwrites a user's files."""
    marker = folder / _OWNERSHIP_MARKER
    if marker.exists():
        return
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InfrastructureFault(
            f"cannot install prime-rl, because {folder} holds other files. "
            f"Set {FOLDER_VARIABLE} to a new or empty folder"
        )
    check_disk_space(folder, _INSTALL_GB, "installing prime-rl")
    folder.mkdir(exist_ok=True)
    marker.touch()


def _run_install_step(command: list[str], folder: Path) -> None:
    environment = _inherited_environment() | {"GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}
    with ProcessTree(command, folder, environment, sys.__stderr__) as tree:
        status = tree.wait(_STEP_TIMEOUT_SECONDS)
    if status != 0:
        outcome = "did not finish in time" if status is None else f"ended with status {status}"
        raise InfrastructureFault(
            f"installing prime-rl failed: {Path(command[0]).name} {outcome}. "
            "Run `trainwright setup` to resume the installation"
        )


def _inherited_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
