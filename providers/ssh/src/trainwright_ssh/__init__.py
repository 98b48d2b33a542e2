"""Provider `ssh`: runs jobs on the user's own machines, one job on each free GPU."""

from trainwright import Register, hookimpl
from trainwright_ssh.provider import SshProvider

__all__ = ["SshProvider"]


@hookimpl
def register_providers(register: Register) -> None:
    register(SshProvider)
