"""The settings of the `ssh` provider."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from trainwright import Table


class SshConfig(Table):
    hosts: tuple[Annotated[str, Field(pattern=r"^\w[\w.@:+-]*$")], ...] = ()
    """The hosts, as you would give them to `ssh`. Earlier hosts are preferred."""
    ssh_config: Path | None = None
    """An SSH config file to use in place of your own."""
    host_folder: str = Field(default=".cache/trainwright/ssh", min_length=1)
    """Where each host keeps the code and the running jobs. A relative path starts in your home folder there."""
    python: str | None = None
    """An interpreter on the hosts that already has the libraries. If it is set, no library is installed."""
    max_jobs: int = Field(default=16, ge=1, le=1000)
    """The most jobs that run at once, on all hosts together."""
    cpu_jobs: int = Field(default=1, ge=1, le=256)
    """How many jobs run at once on a host without an NVIDIA GPU."""
    overhead_minutes: float = Field(default=120, gt=0)
    """The time that a job gets in addition to its training limit, for downloads, loading and evaluation."""
    lost_minutes: float = Field(default=30, gt=0)
    """How long a host may be silent, while another host answers, before its job moves."""
    poll_seconds: float = Field(default=2, gt=0)
    """How often a host is asked about a job or about its free GPUs."""
    send_hf_token: bool = False
    """Whether jobs get your Hugging Face token, which gated and private models need."""
