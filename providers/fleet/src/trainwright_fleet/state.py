"""The state that the parts of a pool share."""

import math
from dataclasses import dataclass, field

from trainwright import Home, get_logger, redact
from trainwright_fleet.backend import Pod, PodBackend
from trainwright_fleet.config import FleetConfig
from trainwright_fleet.orders import Orders
from trainwright_fleet.rentals import Rentals

log = get_logger("fleet")


@dataclass(frozen=True)
class Failure:
    """When and why something failed."""

    time: float
    reason: str


@dataclass
class PoolState:
    """A provider's records and back end, and what this process has lately learnt from the cloud."""

    provider: str
    home: Home
    config: FleetConfig
    backend: PodBackend
    orders: Orders
    rentals: Rentals
    listed: dict[str, Pod] = field(default_factory=dict)
    """This home's pods in the latest listing, by name."""
    listed_at: float = -math.inf
    failed_boots: list[Failure] = field(default_factory=list)
    """The pods that have failed to boot since a pod last became ready."""

    def now(self) -> float:
        return self.backend.clock.now()

    def retire_failed_pod(self, name: str, reason: str) -> None:
        """Retire a pod with a warning, and remember if it failed while booting."""
        rental = self.rentals.get(name)
        if not rental.usable:
            return
        log.warning("replacing a pod", pod=name, cause=reason)
        if rental.state == "boot":
            self.failed_boots.append(Failure(self.now(), reason))
        self.rentals.retire(name, reason, self.now())


def describe_error(error: Exception) -> str:
    """Return an error's message without any secrets. An error that has no message is described by its type."""
    return redact(str(error) or type(error).__name__)
