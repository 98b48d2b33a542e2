"""The interfaces that a cloud implements, and the errors through which it says what happened.

After any error that is not defined here, the fleet assumes that the call may or may not have worked.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from trainwright import Bundle, InfrastructureFault, JobFolder, Progress, Stored
from trainwright_fleet.config import Rung


class NoStock(InfrastructureFault):
    """No pod was created, but another rung of the ladder may be available."""


class Refused(InfrastructureFault):
    """The cloud did nothing, and asking again will not help. Examples are a wrong key, no balance and a bad request."""


class Throttled(InfrastructureFault):
    """The cloud did nothing, and must not be called again for `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"rate limited for {seconds:g} s")
        self.seconds = seconds


class BadHost(InfrastructureFault):
    """This pod is unusable, but another pod may work."""


class Offer(Stored):
    """The current price and the memory of one GPU of a given type."""

    gpu: str
    cloud: str
    usd_per_gpu_hour: float
    memory_gb: float


class Pod(Stored):
    """A rented machine, as the cloud lists it. A pod costs money for as long as it exists."""

    id: str
    name: str
    usd_per_hour: float | None = None
    address: tuple[str, int] | None = None
    """The host and port at which the pod can be reached, once it has started."""
    stopped: bool = False


class Clock:
    """The fleet's time, in seconds. A simulated cloud has a clock of its own."""

    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class Machine(ABC):
    """A connection to one pod.

    Every call may be repeated. Every call also tells the pod's watchdog that the controller is alive.
    """

    @abstractmethod
    async def prepare(self, bundle: Bundle) -> bool:
        """Start installing and checking what the bundle needs, and return whether that has finished.

        Raises BadHost if the installation or the check failed.
        """

    async def send_weights(self, key: str, folder: Path) -> bool:
        """Copy the weights in `folder` to the `JobFolder.weights` of a job that is about to start, and return True.

        This method is optional. If it returns False, the bundle that `start` receives holds the weights in Base64.
        """
        return False

    async def send_checkpoint(self, key: str, checkpoint: Path) -> None:  # noqa: B027
        """Copy a file to the `JobFolder.checkpoint` of a job that is about to start. Leave a started job as it is.

        This method is optional. If it does nothing or raises, the job trains from the beginning.
        """

    async def fetch_checkpoint(self, key: str, target: Path) -> bool:
        """Copy a running job's `JobFolder.checkpoint` to the file `target`, and return True once all of it is there.

        Return False if the job has no checkpoint, or none since the last call. This method is optional. It runs at the
        same time as other calls, and may be cancelled. An error in it affects neither the job nor the pod.
        """
        return False

    @abstractmethod
    async def start(self, key: str, bundle: Bundle, seconds: float) -> None:
        """Run a job for at most `seconds`, in place of any other job. The job must outlive this connection."""

    @abstractmethod
    async def poll(self, key: str) -> Progress | None:
        """Return the job's progress, or None once it has ended. Raises BadHost if the pod does not have the job."""

    @abstractmethod
    async def fetch(self, key: str, folder: JobFolder) -> None:
        """Copy a job's outputs and its last progress into `folder`.

        The fleet calls this when the job has ended. It also calls this when the job starts its evaluation, in order
        to save the new weights, and it tolerates a failure of that earlier call.
        """

    @abstractmethod
    async def stop(self) -> None:
        """End the pod's job, if it has one."""

    async def close(self) -> None:  # noqa: B027
        """Close the connection. The pod and its job keep running."""


class PodBackend(ABC):
    """The calls with which the fleet rents, lists and deletes the pods of one cloud."""

    clock = Clock()

    @abstractmethod
    async def offers(self, rungs: Sequence[Rung]) -> Sequence[Offer]:
        """Return current prices. They must cover every GPU in `rungs` that the cloud has."""

    async def has_stock(self, rung: Rung) -> bool | None:
        """Return whether such a pod could be rented now, or None if the cloud does not say. This method is optional."""
        return None

    @abstractmethod
    async def create(self, name: str, rung: Rung) -> Pod:
        """Ask the cloud for a pod exactly once. After an unclear answer, the fleet looks for the name in `list`."""

    @abstractmethod
    async def list(self) -> Sequence[Pod]:
        """Return all of the account's pods, or raise. Never return only some, because a missing pod counts as gone."""

    @abstractmethod
    async def delete(self, id: str) -> None:
        """Ask the cloud to delete a pod. The fleet repeats this call until the pod is no longer listed."""

    @abstractmethod
    async def connect(self, pod: Pod) -> Machine:
        """Connect to a pod that has an address. If this fails, the fleet tries again."""

    async def close(self) -> None:  # noqa: B027
        """Close any connections to the cloud. The back end may be used again afterwards."""
