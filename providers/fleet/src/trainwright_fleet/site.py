"""What the parts of a pool share."""

import math
from dataclasses import dataclass, field

from trainwright.log import get_logger
from trainwright.store.home import Home
from trainwright_fleet.backend import Pod, PodBackend
from trainwright_fleet.config import FleetConfig
from trainwright_fleet.orders import Orders
from trainwright_fleet.rentals import Rentals

log = get_logger("fleet")


@dataclass
class Site:
    provider: str
    home: Home
    config: FleetConfig
    backend: PodBackend
    orders: Orders
    rentals: Rentals
    listed: dict[str, Pod] = field(default_factory=dict)
    """Our pods in the latest listing, by name."""
    listed_at: float = -math.inf
    failed_boots: list[tuple[float, str]] = field(default_factory=list)
    """When and why, since the last pod that became ready."""

    def now(self) -> float:
        return self.backend.clock.now()

    def give_up(self, name: str, reason: str) -> None:
        """Retire a pod that has failed."""
        if (rental := self.rentals.get(name)).usable:
            log.warning("replacing a pod", pod=name, cause=reason)
            if rental.state == "boot":
                self.failed_boots.append((self.now(), reason))
            self.rentals.retire(name, reason, self.now())
