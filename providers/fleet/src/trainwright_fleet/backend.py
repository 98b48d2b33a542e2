"""What a cloud must supply. Any error not named here means that the call may or may not have worked."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from trainwright.errors import InfrastructureFault
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.folder import JobFolder
from trainwright.jobs.result import Progress
from trainwright.stored import Stored
from trainwright_fleet.config import Rung


class NoStock(InfrastructureFault):
    """No pod was made, and another rung may do."""


class Refused(InfrastructureFault):
    """Nothing was done, and asking again will not help: a wrong key, an empty balance, a bad request."""


class Throttled(InfrastructureFault):
    """Nothing was done, and the cloud wants this long without calls."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"rate limited for {seconds:g} s")
        self.seconds = seconds


class BadHost(InfrastructureFault):
    """This pod is of no use, and another may be."""


class Offer(Stored):
    gpu: str
    cloud: str
    usd_per_gpu_hour: float
    memory_gb: float


class Pod(Stored):
    """A pod that exists, and so costs money."""

    id: str
    name: str
    usd_per_hour: float | None = None
    address: tuple[str, int] | None = None
    """Where it can be reached, once it has started."""
    stopped: bool = False


class Clock:
    """The fleet's time, in seconds. A simulated cloud brings its own."""

    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Machine(ABC):
    """A connection to one pod. Every call may be repeated, and tells the pod's watchdog that the controller lives."""

    @abstractmethod
    async def prepare(self, bundle: Bundle) -> bool:
        """Start installing and checking what this bundle needs. True once that is done; BadHost if it failed."""

    @abstractmethod
    async def start(self, key: str, bundle: Bundle, seconds: float) -> None:
        """Run a job in place of any other, apart from this connection and for at most this long."""

    @abstractmethod
    async def poll(self, key: str) -> Progress | None:
        """None once the job has ended. BadHost if the pod does not know it."""

    @abstractmethod
    async def fetch(self, key: str, folder: JobFolder) -> None:
        """Bring an ended job's outputs and last progress into `folder`."""

    @abstractmethod
    async def stop(self) -> None:
        """End the job, if there is one."""

    async def close(self) -> None:  # noqa: B027
        """Hang up. The pod goes on."""


class PodBackend(ABC):
    clock = Clock()

    @abstractmethod
    async def offers(self, rungs: Sequence[Rung]) -> Sequence[Offer]:
        """Live prices, at least of those rungs' GPUs that the cloud has."""

    @abstractmethod
    async def create(self, name: str, rung: Rung) -> Pod:
        """Ask once, and never again for this name: after an unclear answer the fleet looks the name up."""

    @abstractmethod
    async def list(self) -> Sequence[Pod]:
        """All of the account's pods, or an error. Never a part, since a pod that is absent counts as gone."""

    @abstractmethod
    async def delete(self, id: str) -> None:
        """The fleet repeats this until the pod is no longer listed."""

    @abstractmethod
    async def connect(self, pod: Pod) -> Machine:
        """For a pod that has an address. The fleet tries again while this fails."""

    async def close(self) -> None:  # noqa: B027
        """Free connections. It may be used again afterwards."""
