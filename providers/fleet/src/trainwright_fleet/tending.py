"""One pod, from its boot through its jobs to its retirement."""

import contextlib
import math
import shutil
import time

from trainwright.jobs.folder import JobFolder
from trainwright.jobs.result import Fault, Progress, Result
from trainwright.log import redact
from trainwright_fleet.backend import BadHost, Machine
from trainwright_fleet.orders import Order
from trainwright_fleet.rentals import Rental
from trainwright_fleet.site import Site

SILENT_SECONDS = 300
_SHORTEST_POLL, _POLL, _LONGEST_POLL = 2.0, 5.0, 30.0
_STALE_SECONDS = 120
_SHORTEST_JOB = 10
"""With money for fewer seconds, a job would be due before it had started."""
_NOTE_SECONDS = 0.5


class Tender:
    def __init__(self, site: Site, name: str) -> None:
        self._site, self._name = site, name
        self._machine: Machine | None = None
        self._started: str | None = None
        self._ready = self._reached = False
        self._began = self._needed = site.now()
        self._silent_since = math.inf
        self._noted = -math.inf

    async def run(self) -> None:
        try:
            while (rental := self._site.rentals.get(self._name)).usable:
                if seconds := await self._step(rental):
                    await self._site.backend.clock.sleep(seconds)
        finally:
            await self.hang_up()

    async def rescue(self) -> None:
        """Fetch the job's result if it is there, and start nothing."""
        rental = self._site.rentals.get(self._name)
        self._started = rental.job
        with contextlib.suppress(Exception):
            await self._follow(rental)
        await self.hang_up()

    async def hang_up(self) -> None:
        machine, self._machine = self._machine, None
        if machine:
            with contextlib.suppress(Exception):
                await machine.close()

    async def _step(self, rental: Rental) -> float:
        """Returns how long to wait before the next."""
        site = self._site
        try:
            seconds = await (self._follow(rental) if rental.state == "job" else self._find_work(rental))
            self._silent_since = math.inf
            return seconds
        except BadHost as error:
            site.give_up(self._name, redact(str(error)))
        except Exception as error:
            await self.hang_up()
            # While the cloud does not answer either, the fault may be our own network's, and the job is left alone.
            online = site.now() - site.listed_at < _STALE_SECONDS
            self._silent_since = min(self._silent_since, site.now()) if online else math.inf
            booting = rental.state == "boot" and not self._reached
            patience = 60 * site.config.connect_minutes if booting else SILENT_SECONDS
            if site.now() - self._silent_since > patience:
                cause = redact(str(error) or type(error).__name__)
                site.give_up(self._name, f"it could not be reached for {patience / 60:g} minutes: {cause}")
        return _POLL

    async def _connected(self) -> Machine:
        if self._machine is None:
            pod = self._site.listed.get(self._name)
            if pod is None or pod.address is None:
                raise ConnectionError("it has no address")
            self._machine, self._reached = await self._site.backend.connect(pod), True
        return self._machine

    async def _find_work(self, rental: Rental) -> float:
        site, now = self._site, self._site.now()
        if not (order := next((order for order in site.orders.waiting() if self._may_take(rental, order)), None)):
            if now - self._needed >= site.config.idle_seconds(rental.boot_seconds):
                site.rentals.retire(self._name, "it was idle", now)
            elif rental.state == "boot" and self._ready:
                site.rentals.move(self._name, "idle", now)
            return _POLL
        self._needed, machine = now, await self._connected()
        try:
            self._ready = await machine.prepare(site.orders.bundle(order.key))
        except FileNotFoundError:  # It was cancelled meanwhile.
            return _POLL
        except BadHost as error:  # The cause may be in what this job needs, and then every pod would fail.
            site.orders.lose_pod(order.key, "waiting", redact(str(error)), now)
            raise
        if self._ready:
            if rental.state == "boot":
                site.failed_boots.clear()
            self._assign(order)
            return 0
        self._keep_booting(rental, order)
        return _POLL

    def _may_take(self, rental: Rental, order: Order) -> bool:
        site = self._site
        if not order.fits(rental.rung.count, rental.memory_gb):
            return False
        seconds = site.now() - rental.since + order.most_seconds(site.config)
        if order.experiment_of and not order.only_scores:
            seconds = max(seconds, order.seconds_with_a_boot(site.config))
        return not site.rentals.refusal(rental, seconds, site.orders.payer(order.key))

    def _keep_booting(self, rental: Rental, order: Order) -> None:
        site, limit = self._site, 60 * self._site.config.boot_minutes
        if rental.state == "idle":  # This job needs something that the pod's earlier ones did not.
            seconds = limit + order.most_seconds(site.config)
            if site.rentals.refusal(rental, seconds, site.orders.payer(order.key)):
                site.rentals.retire(self._name, "the budget does not cover its set-up", site.now())
            else:
                site.rentals.move(self._name, "boot", site.now(), seconds)
        elif site.now() - max(rental.since, self._began) > limit:
            raise BadHost(f"it was not ready within {site.config.boot_minutes:g} minutes")

    def _assign(self, order: Order) -> None:
        site, now = self._site, self._site.now()
        with site.home.database.transaction():
            if site.orders.must_wait(order):
                return
            rental, payer = site.rentals.get(self._name), site.orders.payer(order.key)
            left = 3600 * site.orders.usd_left(order) / max(rental.usd_per_hour, 1e-9)
            seconds = min(order.most_seconds(site.config), left)
            if left < _SHORTEST_JOB:
                site.orders.change(order.key, "waiting", state="ended", fault=site.orders.out_of_money(order))
            elif (
                rental.usable
                and self._may_take(rental, order)
                and site.orders.change(
                    order.key,
                    "waiting",
                    state="running",
                    progress=Progress(stage="starting"),
                    expected_end=0,
                    usd_held=rental.usd(seconds),
                )
            ):
                boot = rental.boot_seconds or now - rental.created
                details = {"job": order.key, "due": now + seconds, "payer": payer, "boot_seconds": boot}
                site.rentals.move(self._name, "job", now, seconds, **details)

    async def _follow(self, rental: Rental) -> float:
        site, machine = self._site, await self._connected()
        if not (order := site.orders.get(rental.job)):
            await machine.stop()
            return self._free()
        if self._started != order.key and (left := rental.due - site.now()) > 0:
            await machine.start(order.key, site.orders.bundle(order.key), left)
        self._started = order.key
        progress = await machine.poll(order.key)
        if progress is None or site.now() >= rental.due:
            return await self._finish(rental, order, machine, ended=progress is None)
        if progress != order.progress and time.monotonic() - self._noted > _NOTE_SECONDS:
            self._noted, end = time.monotonic(), site.now() + (progress.seconds_left or 0)
            site.orders.change(order.key, "running", progress=progress, expected_end=end)
        seconds = min(max(_SHORTEST_POLL, (progress.seconds_left or 0) / 2), _LONGEST_POLL)
        return max(0.1, min(seconds, rental.due - site.now()))

    async def _finish(self, rental: Rental, order: Order, machine: Machine, *, ended: bool) -> float:
        site, folder = self._site, self._site.orders.folder(order.key)
        if not ended:
            await machine.stop()
        shutil.rmtree(folder.outputs, ignore_errors=True)
        await machine.fetch(order.key, folder)
        result, fault = _result(folder), None
        if result is None and site.now() >= rental.due:
            by_budget = rental.due - rental.since < order.most_seconds(site.config) - 1
            overrun = Fault(kind="infrastructure", message="it outlasted its time limit and provider.overhead_minutes")
            fault = site.orders.out_of_money(order) if by_budget else overrun
        with site.home.database.transaction():
            kept = site.rentals.get(self._name).job == order.key
            if kept and site.orders.change(order.key, "running", state="ended", fault=fault):
                if result and result.trained and not result.fault:
                    model, seconds = site.orders.bundle(order.key).model.name, site.now() - rental.since
                    site.home.timings.add(site.provider, rental.rung.label, order.task, model, seconds)
            elif not site.orders.get(order.key):
                site.orders.remove(order.key)
            self._free()
            fault = fault or (result.fault if result else Fault(kind="unexplained", message="the job's process died"))
            if fault and fault.kind in ("infrastructure", "unexplained"):  # So that the retry is on another host.
                site.give_up(self._name, fault.message)
        return 0

    def _free(self) -> float:
        self._needed, self._started, self._noted = self._site.now(), None, -math.inf
        self._site.rentals.move(self._name, "idle", self._needed)
        return 0


def _result(folder: JobFolder) -> Result | None:
    try:
        return Result.model_validate_json(folder.result.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise BadHost("it sent a damaged result") from None
