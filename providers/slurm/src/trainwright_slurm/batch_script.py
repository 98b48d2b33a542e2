"""Describes a job to `sbatch`: its options, its script and its environment."""

import math
import os
import shlex
import sys

from trainwright import Bundle, JobFolder, redact
from trainwright_slurm.config import SlurmConfig

STARTED = "started"
"""The file that the script creates first."""
EXIT_STATUS = "exit_status"
"""The file to which the script writes the runner's exit status. A script that Slurm ends writes none."""
_RUNNER = "import os, pathlib, trainwright; trainwright.run_bundle(pathlib.Path.cwd()); os._exit(0)"


def resource_options(bundle: Bundle, config: SlurmConfig) -> list[str]:
    """Return the options of `sbatch` that say what a job needs, and who pays for it."""
    train_minutes = math.ceil(bundle.task.limits.train_seconds / 60) if bundle.trains else 0
    gpus = bundle.gpus if config.gpus is None else config.gpus
    options = {
        "partition": config.partition,
        "account": config.account,
        "nodes": 1,
        "ntasks": 1,
        "cpus-per-task": config.cpus,
        "mem": f"{math.ceil(config.memory_gb * 1024)}M",
        "gres": ":".join(filter(None, ("gpu", config.gpu_type, str(gpus)))) if gpus else None,
        "time": config.time_limit_minutes or train_minutes + config.overhead_minutes,
    }
    return [*(f"--{name}={value}" for name, value in options.items() if value is not None), *config.sbatch_options]


def script(job: JobFolder, config: SlurmConfig) -> str:
    """Return the batch script. It is a login shell, so that the `setup` commands can load modules."""
    folder = shlex.quote(str(job.path.absolute()))
    lines = [
        "#!/bin/bash -l" if config.setup else "#!/bin/sh",
        f"cd {folder} && touch {STARTED} || exit",
        f"exec >> {shlex.quote(str(job.log.absolute()))} 2>&1",
        *(f"{{ {command}\n}} || exit" for command in config.setup),
        f"cd {folder}",
        shlex.join([config.python or sys.executable, "-P", "-u", "-c", _RUNNER]),
        f"echo $? > {EXIT_STATUS}",
    ]
    return "\n".join(lines) + "\n"


def environment(config: SlurmConfig) -> dict[str, str]:
    """Return this process's variables without its secrets, because Slurm stores them and gives them to the job."""
    variables = {name: value for name, value in os.environ.items() if redact(value) == value}
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # It names the login node's GPUs.
    if config.send_hf_token and "HF_TOKEN" in os.environ:
        variables["HF_TOKEN"] = os.environ["HF_TOKEN"]
    return {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **variables}
