"""Provider `slurm`: runs each job as a batch job, from a login node that shares its files with the cluster."""

from trainwright import Register, hookimpl
from trainwright_slurm.provider import SlurmProvider

__all__ = ["SlurmProvider"]


@hookimpl
def register_providers(register: Register) -> None:
    register(SlurmProvider)
