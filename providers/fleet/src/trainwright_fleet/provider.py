"""A provider made of a pod back end."""

import asyncio
import contextlib
import fcntl
import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from trainwright.errors import InfrastructureFault
from trainwright.inputs.tables import Table
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.result import Progress, Result
from trainwright.log import get_logger
from trainwright.registry import Registry
from trainwright.scheduler.provider import Handle, Provider, Quote
from trainwright.store.home import Home
from trainwright.tasks.models import is_folder
from trainwright.tasks.task import Task
from trainwright_fleet.backend import PodBackend
from trainwright_fleet.config import FleetConfig
from trainwright_fleet.orders import Order, Orders
from trainwright_fleet.pool import Pool
from trainwright_fleet.rentals import Rentals
from trainwright_fleet.renting import Renter
from trainwright_fleet.roll_call import roll_call
from trainwright_fleet.site import Site

_STANDBY_SECONDS = 0.5

log = get_logger("fleet")


class Fleet(Provider):
    """Subclass it with a `name`, a `Config` that extends FleetConfig, and `backend`."""

    Config: ClassVar[type[Table]] = FleetConfig

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config, folder)
        self._home: Home | None = None
        self._registry: Registry | None = None
        self._running: asyncio.Task[None] | None = None

    def attach_home(self, home: Home, registry: Registry) -> None:
        self._home, self._registry = home, registry

    def limit_machines(self, count: int) -> int:
        self.config = self.config.model_copy(update={"max_pods": count})
        return self.capacity()

    @abstractmethod
    def backend(self) -> PodBackend:
        """Called once. Raise ConfigError here for a missing key."""

    @functools.cached_property
    def _site(self) -> Site:
        home = self._home or Home(self.folder)
        orders = Orders(home, self.name, self.folder / "jobs")
        rentals = Rentals(home, self.name, orders, self.config, simulated=self.simulated)
        return Site(self.name, home, self.config, self.backend(), orders, rentals)

    @functools.cached_property
    def _renter(self) -> Renter:
        return Renter(self._site, (self._registry or Registry()).get("ladder", self.config.strategy)())

    def capacity(self) -> int:
        """Twice the pods, so that one that comes free finds a job at hand."""
        self._renter  # noqa: B018 - A missing key or an unknown strategy is refused before anything is queued.
        return 2 * int(self.config.max_pods)

    async def start(self, bundle: Bundle, key: str) -> Handle:
        if is_folder(bundle.model.name) and not self.simulated:
            raise InfrastructureFault(f"a pod cannot read the folder {bundle.model.name}: use a Hugging Face id")
        self._keep_running()
        self._site.orders.add(key, bundle, self._site.now())
        return {"key": key}

    async def poll(self, handle: Handle) -> Progress | None:
        self._keep_running()
        order = self._site.orders.get(handle["key"])
        return order.progress if order and order.state != "ended" else None

    async def collect(self, handle: Handle, folder: Path) -> Result:
        """Its cost is 0 here, since the pod's time is in the ledger already."""
        if not (order := self._site.orders.get(handle["key"])):
            raise InfrastructureFault("the job was cancelled")
        result = self._site.orders.folder(order.key).collect(folder)
        return Result(fault=order.fault) if order.fault else result

    async def cancel(self, handle: Handle) -> None:
        self._site.orders.remove(handle["key"])

    async def recover(self) -> Mapping[str, Handle]:
        self._keep_running()
        return {key: {"key": key} for key in self._site.orders.keys()}  # noqa: SIM118

    async def close(self) -> None:
        if running := self._running:
            self._running = None
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
        with self._lead() as leading:
            if leading:
                await Pool(self._site, self._renter).wind_down(everything=False, alone=True)
                if left := self._site.rentals.live():
                    advice = "`trainwright worker --once` collects their jobs, and `trainwright pods down` ends them"
                    log.warning(f"{len(left)} pods are still there", cause=advice)
        await self._site.backend.close()

    async def quote(self, task: Task, gpus: int) -> Quote:
        order = Order(key="", task=task.name, gpus=gpus, memory_gb=task.limits.gpu_memory_gb, train_seconds=0, since=0)
        try:
            rung, offer = (await self._renter.choices(order))[0]
        finally:
            await self._site.backend.close()
        return Quote(
            jobs_at_once=self.config.max_pods, gpu=rung.label, usd_per_hour=rung.count * offer.usd_per_gpu_hour
        )

    async def pods(self, *, down: bool = False) -> list[dict[str, Any]]:
        """This home's pods, checked against the cloud. With `down`, those that are left after ending them all."""
        site = self._site
        try:
            with self._lead() as leading:
                if down:
                    await Pool(site, self._renter).wind_down(everything=True, alone=leading)
                elif leading:
                    await roll_call(site)
        finally:
            await site.backend.close()
        if down and not leading:
            log.warning("a worker is running", cause="it will rent pods again for the jobs that wait")
        return [
            {
                **rental.model_dump(include={"name", "id", "state", "usd_per_hour", "job"}),
                "provider": self.name,
                "gpu": rental.rung.label,
                "seconds": site.now() - rental.created,
                "simulated": self.simulated,
            }
            for rental in site.rentals.live()
        ]

    def _keep_running(self) -> None:
        if self._running and self._running.done():
            error = None if self._running.cancelled() else self._running.exception()
            log.error("pool_failed", cause=repr(error))
            self._running = None
        self._running = self._running or asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            with self._lead() as leading:
                if leading:
                    # So that `trainwright pods` reaches this cloud, whatever the settings are by then.
                    self._site.home.note(f"provider:{self.name}", self.config.model_dump_json())
                    await Pool(self._site, self._renter).run()
            await asyncio.sleep(_STANDBY_SECONDS)

    @contextlib.contextmanager
    def _lead(self) -> Iterator[bool]:
        """Whether this process now holds the pool. The kernel frees the lock however the process ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "pool.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                leading = False
            else:
                leading = True
            yield leading
