"""Makes this machine appear to have two GPUs and prime-rl installed, by putting stand-ins in the programs' places."""

import json
import os
import sys
from pathlib import Path

import psutil

from lab import alive
from trainwright_prime_rl import installation

DOUBLES = Path(__file__).parent
GPUS = ("0, GPU-aaa, NVIDIA A40, 575.57.08, 8.6", "1, GPU-bbb, NVIDIA A40, 575.57.08, 8.6")
"""nvidia-smi's line for each GPU: index, UUID, name, driver and compute capability."""


class StandInInstallation:
    """An installation folder with stand-ins for `rl`, `sft`, `vllm` and `python`, and `nvidia-smi` on the PATH."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self._bin_folder = folder / ".venv/bin"
        self._system_bin_folder = folder.with_name("system")
        # The check of the GPUs is the only use of `python` that begins with -P.
        versions = '{"vllm": "0.26.0", "torch": "2.11.0"}'
        self.set_shell_program("python", f'[ "$1" = -P ] || exec "{sys.executable}" "$@"\necho \'{versions}\'')
        self.set_python_program("sft", "stand_in_sft.py")
        self.set_python_program("rl", "stand_in_rl.py")
        self.set_python_program("vllm", "stand_in_vllm.py")
        (folder / installation.INSTALLED_MARKER).write_text(installation.COMMIT)
        _write_executable(self._system_bin_folder / "gcc", "exit 1")  # It is looked for, and never run.
        self.set_gpus(*GPUS)
        self.set_script()
        monkeypatch.setenv(installation.FOLDER_VARIABLE, str(folder))
        monkeypatch.setenv("PATH", f"{self._system_bin_folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set_shell_program(self, name, shell_code):
        """Replace one of the installation's programs with a shell script."""
        _write_executable(self._bin_folder / name, shell_code)

    def set_python_program(self, name, file_name):
        """Replace one of the installation's programs with a Python script from tests/doubles."""
        self.set_shell_program(name, f'exec "{sys.executable}" "{DOUBLES / file_name}" "$@"')

    def set_gpus(self, *lines):
        """Make `nvidia-smi` list these GPUs. Each line has the format of GPUS."""
        memory_lines = []
        for line in lines:
            index, uuid, *_ = line.split(", ")
            memory_lines.append(f"{index}, {uuid}, 46068")
        memory = "\n".join(memory_lines)
        details = "\n".join(lines)
        shell_code = f'case "$1" in *memory*) echo "{memory}";; *) echo "{details}";; esac'
        _write_executable(self._system_bin_folder / "nvidia-smi", shell_code)

    def set_script(self, *rl_launches, **vllm_behaviour):
        """Say what goes wrong in each launch of `rl`, in order, and how `vllm` behaves.

        stand_in_rl.py and stand_in_vllm.py describe the two formats. The keyword `sft_launches` scripts `sft`.
        """
        (self.folder / "script.json").write_text(json.dumps({"launches": rl_launches, **vllm_behaviour}))

    def recorded(self, name):
        """Return the values that the stand-in programs have recorded under `name`."""
        path = self.folder / f"{name}.jsonl"
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_text().splitlines()]

    def running_pids(self):
        """Return the ids of the stand-in programs, and of their subprocesses, that are still running."""
        pids = self.recorded("pids")
        assert pids, "nothing was launched"
        return [pid for pid in pids if psutil.pid_exists(pid) and alive(psutil.Process(pid))]


def _write_executable(path, shell_code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{shell_code}\n")
    path.chmod(0o755)
