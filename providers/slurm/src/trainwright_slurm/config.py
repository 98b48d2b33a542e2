"""The settings of the `slurm` provider."""

from typing import Annotated

from pydantic import Field

from trainwright import Table


class SlurmConfig(Table):
    partition: str | None = Field(default=None, min_length=1)
    """The partition in which jobs run. The default is the cluster's."""
    account: str | None = Field(default=None, min_length=1)
    """The account that pays for the jobs. The default is the cluster's."""
    gpus: int | None = Field(default=None, ge=0)
    """The GPUs that each job asks for.

    The default is the number that its trainer uses. Use 0 for a partition without GPUs.
    """
    gpu_type: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    """The cluster's name for a type of GPU, as `sinfo -o %G` shows it."""
    cpus: int = Field(default=4, ge=1)
    """The processors that each job asks for."""
    memory_gb: float = Field(default=32, gt=0)
    """The main memory that each job asks for."""
    time_limit_minutes: int | None = Field(default=None, ge=1)
    """Slurm's limit for each job. The default is the task's `train_seconds` plus `overhead_minutes`."""
    overhead_minutes: int = Field(default=30, ge=1)
    """The time that a job gets for loading, and for a whole evaluation."""
    sbatch_options: tuple[Annotated[str, Field(pattern=r"^--\w")], ...] = ()
    """Further options for `sbatch`, such as "--qos=short"."""
    setup: tuple[str, ...] = ()
    """Commands that run in a login shell before each job, such as "module load cuda"."""
    python: str | None = None
    """The interpreter on the compute nodes. The default is the one that runs Trainwright."""
    max_jobs: int = Field(default=16, ge=1, le=1000)
    """The most jobs that are queued or running at once."""
    poll_seconds: float = Field(default=10, gt=0)
    """How often Slurm is asked about the jobs. One call covers them all."""
    send_hf_token: bool = False
    """Whether jobs inherit the variable HF_TOKEN. No other variable that is named like a secret is passed on."""
