"""The base class of providers that run jobs on a pool of rented pods."""

import asyncio
import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import filelock

from trainwright import (
    Bundle,
    Check,
    Handle,
    Home,
    InfrastructureFault,
    Progress,
    Provider,
    Quote,
    Registry,
    Result,
    Table,
    Task,
    get_logger,
)
from trainwright_fleet.autoscaler import Autoscaler
from trainwright_fleet.backend import NoStock, PodBackend, Refused
from trainwright_fleet.config import FleetConfig
from trainwright_fleet.hub_token import check_remote_access
from trainwright_fleet.orders import Order, Orders
from trainwright_fleet.pool import Pool
from trainwright_fleet.reconcile import reconcile
from trainwright_fleet.rentals import Rentals
from trainwright_fleet.state import PoolState
from trainwright_fleet.tables import add_tables

_STANDBY_SECONDS = 0.5
"""How often a process tries to take over the pool from another process."""
_STOCK = {True: ", in stock", False: ", out of stock", None: ""}

log = get_logger("fleet")


class Fleet(Provider):
    """A provider that rents pods, keeps them warm between jobs, and enforces the budgets.

    A subclass has a `name`, a `Config` that extends FleetConfig, and a `backend` method.
    """

    Config: ClassVar[type[Table]] = FleetConfig
    transfers_weights = True

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config, folder)
        self._home: Home | None = None
        self._registry: Registry | None = None
        self._pool_task: asyncio.Task[None] | None = None

    @abstractmethod
    def backend(self) -> PodBackend:
        """Create the cloud's back end. This is called once, and should raise ConfigError if an API key is missing."""

    def attach_home(self, home: Home, registry: Registry) -> None:
        self._home = home
        self._registry = registry

    def limit_machines(self, count: int) -> int:
        self.config = self.config.model_copy(update={"max_pods": count})
        return self.capacity()

    def capacity(self) -> int:
        """Return twice the number of pods, so that a job is already waiting whenever a pod becomes free."""
        self._autoscaler  # noqa: B018 - A missing key or an unknown strategy must be refused before anything is queued.
        return 2 * int(self.config.max_pods)

    async def start(self, bundle: Bundle, key: str) -> Handle:
        if bundle.model.is_folder and not self.simulated:
            raise InfrastructureFault(f"a pod cannot read the folder {bundle.model.name}: use a Hugging Face id")
        self._ensure_pool_task()
        self._pool_state.orders.add(key, bundle, self._pool_state.now())
        return {"key": key}

    async def poll(self, handle: Handle) -> Progress | None:
        self._ensure_pool_task()
        order = self._pool_state.orders.get(handle["key"])
        return order.progress if order and order.state != "ended" else None

    async def collect(self, handle: Handle, folder: Path) -> Result:
        """Put a job's outputs into `folder`. The result's cost is 0, because the ledger already has the pod's time."""
        orders = self._pool_state.orders
        order = orders.get(handle["key"])
        if order is None:
            raise InfrastructureFault("the job was cancelled")
        return orders.collect(order, folder)

    async def cancel(self, handle: Handle) -> None:
        self._pool_state.orders.remove(handle["key"])

    async def recover(self) -> Mapping[str, Handle]:
        self._ensure_pool_task()
        return {key: {"key": key} for key in self._pool_state.orders.all_keys()}

    async def close(self) -> None:
        pool_task, self._pool_task = self._pool_task, None
        if pool_task:
            pool_task.cancel()
            await asyncio.gather(pool_task, return_exceptions=True)
        with self._try_to_lead() as is_leader:
            if is_leader:
                await self._create_pool().shut_down(all_pods=False, is_leader=True)
                if remaining := self._pool_state.rentals.live():
                    advice = "`trainwright worker --once` collects their jobs, and `trainwright pods down` ends them"
                    log.warning(f"{len(remaining)} pods are still rented", cause=advice)
        await self._pool_state.backend.close()

    async def quote(self, task: Task, gpus: int) -> Quote:
        try:
            rungs = await self._autoscaler.suitable_rungs(_order_like(task, gpus, task.limits.gpu_memory_gb))
        finally:
            await self._pool_state.backend.close()
        prices = [rung.count * offer.usd_per_gpu_hour for rung, offer in rungs]
        return Quote(
            jobs_at_once=self.config.max_pods,
            gpu=rungs[0][0].label,
            usd_per_hour=prices[0],
            price_range=(min(prices), max(prices)),
        )

    async def diagnose(self, bundles: Sequence[Bundle], *, quick: bool) -> Sequence[Check]:
        checks = []
        try:
            for bundle in bundles:
                checks.append(await self._check_ladder(bundle, with_stock=not quick))
        except InfrastructureFault as error:
            if not quick or isinstance(error, Refused):  # A run outlasts a short failure of the cloud.
                raise
        finally:
            await self._pool_state.backend.close()
        if not self.simulated:
            sends_token = getattr(self.config, "send_hf_token", False)
            checks += await asyncio.to_thread(check_remote_access, bundles, sends_token=sends_token)
        return checks

    async def _check_ladder(self, bundle: Bundle, *, with_stock: bool) -> Check:
        name = f"GPUs for {bundle.task.name}, {bundle.model.name}"
        order = _order_like(bundle.task, bundle.gpus, bundle.least_gpu_memory_gb)
        try:
            rungs = await self._autoscaler.suitable_rungs(order)
        except NoStock as error:
            return Check(name, False, f"{error}. Add a suitable rung, or raise its max_usd_per_hour")
        stock = [await self._pool_state.backend.has_stock(rung) if with_stock else None for rung, _ in rungs]
        descriptions = [
            f"{rung.label} at ${rung.count * offer.usd_per_gpu_hour:.2f} an hour{_STOCK[has_stock]}"
            for (rung, offer), has_stock in zip(rungs, stock, strict=True)
        ]
        detail = f"a job needs {order.memory_gb:.0f} GB, and can have {'; '.join(descriptions)}"
        if unsuitable := {rung.gpu for rung in self.config.ladder} - {rung.gpu for rung, _ in rungs}:
            detail += f". Too small, too dear or not offered: {', '.join(sorted(unsuitable))}"
        if any(rung.count > bundle.gpus for rung, _ in rungs):
            detail += f". A job uses only {bundle.gpus} of a pod's GPUs, so a lower `count` would save money"
        if all(has_stock is False for has_stock in stock):
            return Check(name, False, f"{detail}. Jobs would wait for stock: add other rungs, or try again later")
        return Check(name, True, detail)

    async def pods(self, *, down: bool = False) -> list[dict[str, Any]]:
        """Return this home's pods, checked against the cloud. With `down`, delete them and return any that remain."""
        state = self._pool_state
        try:
            with self._try_to_lead() as is_leader:
                if down:
                    await self._create_pool().shut_down(all_pods=True, is_leader=is_leader)
                elif is_leader:
                    await reconcile(state)
        finally:
            await state.backend.close()
        if down and not is_leader:
            log.warning("a worker is running", cause="it will rent pods again for the jobs that are waiting")
        return [
            {
                **rental.model_dump(include={"name", "id", "state", "usd_per_hour", "job"}),
                "provider": self.name,
                "gpu": rental.rung.label,
                "seconds": state.now() - rental.created,
                "simulated": self.simulated,
            }
            for rental in state.rentals.live()
        ]

    @functools.cached_property
    def _pool_state(self) -> PoolState:
        home = self._home or Home(self.folder)
        add_tables(home)
        orders = Orders(home, self.name, self.folder)
        rentals = Rentals(home, self.name, orders, self.config, simulated=self.simulated)
        return PoolState(self.name, home, self.config, self.backend(), orders, rentals)

    @functools.cached_property
    def _autoscaler(self) -> Autoscaler:
        state = self._pool_state
        ladder = (self._registry or Registry()).get("ladder", self.config.strategy)
        return Autoscaler(state, ladder())

    def _create_pool(self) -> Pool:
        return Pool(self._pool_state, self._autoscaler)

    def _ensure_pool_task(self) -> None:
        """Start the task that runs the pool, or start it again if it has crashed."""
        if self._pool_task and self._pool_task.done():
            error = None if self._pool_task.cancelled() else self._pool_task.exception()
            log.error("pool_failed", cause=repr(error))
            self._pool_task = None
        if self._pool_task is None:
            self._pool_task = asyncio.create_task(self._run_pool_when_leader())

    async def _run_pool_when_leader(self) -> None:
        while True:
            with self._try_to_lead() as is_leader:
                if is_leader:
                    # With the stored config, `trainwright pods` reaches this cloud even after the settings change.
                    self._pool_state.home.note(f"provider:{self.name}", self.config.model_dump_json())
                    await self._create_pool().run()
            await asyncio.sleep(_STANDBY_SECONDS)

    @contextlib.contextmanager
    def _try_to_lead(self) -> Iterator[bool]:
        """Yield whether this process got the pool's lock. The kernel frees the lock however the process ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.folder / "pool.lock", timeout=0))
            except filelock.Timeout:
                is_leader = False
            else:
                is_leader = True
            yield is_leader


def _order_like(task: Task, gpus: int, memory_gb: float) -> Order:
    """Return an order that is never recorded, with which to ask what a job would be given."""
    return Order(key="", task=task.name, gpus=gpus, memory_gb=memory_gb, train_seconds=0, since=0)
