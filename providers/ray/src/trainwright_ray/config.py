"""The Ray provider's settings."""

from pydantic import Field

from trainwright import Table


class RayConfig(Table):
    address: str = Field(default="auto", pattern=r"^auto$|:\d+$")
    """The cluster's address, as `ray://HOST:10001`. On one of its nodes, `auto` and `HOST:6379` also work."""
    max_jobs: int = Field(default=16, ge=1, le=1000)
    """The most jobs that run at once."""
    cpus: float = Field(default=1, ge=0)
    """The processors that each job asks for."""
    gpus: int | None = Field(default=None, ge=0)
    """The GPUs that each job asks for. The default is the number that its trainer uses."""
    resources: dict[str, float] = {}
    """The custom Ray resources that each job asks for."""
    autoscaling: bool = False
    """Whether a job waits when no current node can run it. Otherwise such a job fails."""
    python: str | None = None
    """An interpreter on the nodes that already has the libraries. If it is set, nothing is installed."""
    node_folder: str = "~/.cache/trainwright/node"
    """Where each node keeps its kits and its running jobs."""
