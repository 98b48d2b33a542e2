"""Supervises one pod, from its boot through its jobs to its retirement."""

import asyncio
import contextlib
import math
import shutil
import tempfile
import time
from pathlib import Path

from trainwright import Fault, JobFolder, Progress, Result, Trained, get_logger, redact
from trainwright_fleet.backend import BadHost, Machine
from trainwright_fleet.checkpoints import CheckpointCopier
from trainwright_fleet.orders import Order, read_trained
from trainwright_fleet.rentals import Rental
from trainwright_fleet.state import PoolState, describe_error

UNREACHABLE_SECONDS = 300
"""How long a pod may fail to answer before it is replaced."""
_POLL_SECONDS = 5.0
_MIN_JOB_POLL_SECONDS = 2.0
_MAX_JOB_POLL_SECONDS = 30.0
_STALE_LISTING_SECONDS = 120
"""If the latest listing is older than this, the cloud's API counts as unreachable."""
_MIN_JOB_SECONDS = 10
"""A job whose budget pays for less than this would be stopped before it had started."""
_PROGRESS_WRITE_SECONDS = 0.5
"""The shortest real time between two writes of a job's progress to the database."""
_MAX_SAVE_TRIES = 3
_MOST_STEPS_OF_A_SMOKE_JOB = 2
"""So short a job would make its rung look much faster than the others."""
_LAST_CHECKPOINT_SECONDS = 60
"""How long the deletion of a pod waits for the checkpoint of its job."""

log = get_logger("fleet")


class PodSupervisor:
    """Gives waiting jobs to one pod, follows them, fetches their outputs, and retires the pod if it idles or fails."""

    def __init__(self, state: PoolState, name: str) -> None:
        self._state = state
        self._name = name
        self._machine: Machine | None = None
        self._checkpoints = CheckpointCopier(state, name)
        self._has_connected = False
        self._is_prepared = False
        self._started_key: str | None = None
        self._save_tries = 0
        self._supervised_since = state.now()
        self._last_needed_at = self._supervised_since
        self._unreachable_since = math.inf
        self._progress_written_at = -math.inf

    async def run(self) -> None:
        """Supervise the pod until it is retired."""
        try:
            while (rental := self._state.rentals.get(self._name)).usable:
                if seconds := await self.step(rental):
                    await self._state.backend.clock.sleep(seconds)
        finally:
            await self._disconnect()

    async def fetch_finished_work(self) -> None:
        """Fetch the result, the trained weights or the checkpoint of the pod's job. This starts nothing."""
        rental = self._state.rentals.get(self._name)
        self._started_key = rental.job
        with contextlib.suppress(Exception):
            await self._follow_job(rental)
            await self._checkpoints.wait(_LAST_CHECKPOINT_SECONDS)
        await self._disconnect()

    async def step(self, rental: Rental) -> float:
        """Do what the pod needs next, and return the seconds to wait before the following step."""
        try:
            if rental.state == "job":
                seconds = await self._follow_job(rental)
            else:
                seconds = await self._find_job(rental)
        except BadHost as error:
            self._state.retire_failed_pod(self._name, redact(str(error)))
            return _POLL_SECONDS
        except Exception as error:
            await self._disconnect()
            self._retire_if_unreachable(rental, error)
            return _POLL_SECONDS
        self._unreachable_since = math.inf
        return seconds

    # The connection.

    async def _connect(self) -> Machine:
        if self._machine is None:
            pod = self._state.listed.get(self._name)
            if pod is None or pod.address is None:
                raise ConnectionError("the pod has no address")
            self._machine = await self._state.backend.connect(pod)
            self._has_connected = True
        return self._machine

    async def _disconnect(self) -> None:
        await self._checkpoints.cancel()
        machine, self._machine = self._machine, None
        if machine:
            with contextlib.suppress(Exception):
                await machine.close()

    def _retire_if_unreachable(self, rental: Rental, error: Exception) -> None:
        state = self._state
        if state.now() - state.listed_at >= _STALE_LISTING_SECONDS:
            # The cloud's API does not answer either, so our own network may be down. The job is left alone.
            self._unreachable_since = math.inf
            return
        self._unreachable_since = min(self._unreachable_since, state.now())
        is_starting = rental.state == "boot" and not self._has_connected
        limit = 60 * state.config.connect_minutes if is_starting else UNREACHABLE_SECONDS
        if state.now() - self._unreachable_since > limit:
            reason = f"the pod could not be reached for {limit / 60:g} minutes: {describe_error(error)}"
            state.retire_failed_pod(self._name, reason)

    # A pod without a job.

    async def _find_job(self, rental: Rental) -> float:
        state, now = self._state, self._state.now()
        order = next((order for order in state.orders.waiting() if self._may_take(rental, order)), None)
        if order is None:
            if now - self._last_needed_at >= state.config.idle_seconds(rental.boot_seconds):
                state.rentals.retire(self._name, "the pod was idle", now)
            elif rental.state == "boot" and self._is_prepared:
                state.rentals.transition(self._name, "idle", now)
            return _POLL_SECONDS
        self._last_needed_at = now
        machine = await self._connect()
        try:
            self._is_prepared = await machine.prepare(state.orders.bundle(order.key))
        except FileNotFoundError:  # The job was cancelled in the meantime, or has lost its data.
            return _POLL_SECONDS
        except BadHost as error:
            # The failure counts against the job too. If the cause is something that it needs, every pod would fail.
            state.orders.lose_pod(order.key, "waiting", redact(str(error)), now)
            raise
        if not self._is_prepared:
            self._continue_booting(rental, order)
            return _POLL_SECONDS
        if rental.state == "boot":
            state.failed_boots.clear()
        self._assign(order)
        return 0

    def _may_take(self, rental: Rental, order: Order) -> bool:
        """Return whether the job fits the pod, and the caps of its run and the home cover its longest duration."""
        state = self._state
        if not order.fits(rental.rung.count, rental.memory_gb):
            return False
        seconds = state.now() - rental.since + order.max_seconds(state.config)
        if order.experiment_of and not order.only_scores:
            seconds = max(seconds, order.seconds_to_reserve(state.config))
        return not state.rentals.exceeded_cap(rental, seconds, state.orders.payer(order.key))

    def _continue_booting(self, rental: Rental, order: Order) -> None:
        state = self._state
        boot_limit = 60 * state.config.boot_minutes
        if rental.state == "idle":  # This job needs an installation that the pod's earlier jobs did not.
            seconds = boot_limit + order.max_seconds(state.config)
            if state.rentals.exceeded_cap(rental, seconds, state.orders.payer(order.key)):
                state.rentals.retire(self._name, "the budget does not cover the pod's set-up", state.now())
            else:
                state.rentals.transition(self._name, "boot", state.now(), seconds)
        elif state.now() - max(rental.since, self._supervised_since) > boot_limit:
            raise BadHost(f"the pod was not ready within {state.config.boot_minutes:g} minutes")

    def _assign(self, order: Order) -> None:
        """Give a job to the pod, for as long as both its time limit and its episode's budget allow."""
        state, orders, now = self._state, self._state.orders, self._state.now()
        with state.home.database.transaction():
            if orders.must_wait_for_money(order):
                return
            rental = state.rentals.get(self._name)
            affordable_seconds = 3600 * orders.usd_left(order) / max(rental.usd_per_hour, 1e-9)
            if affordable_seconds < _MIN_JOB_SECONDS:
                orders.update(order.key, "waiting", state="ended", fault=orders.out_of_money_fault(order))
                return
            if not (rental.usable and self._may_take(rental, order)):
                return
            seconds = min(order.max_seconds(state.config), affordable_seconds)
            was_waiting = orders.update(
                order.key,
                "waiting",
                state="running",
                progress=Progress(stage="starting"),
                expected_end=0,
                usd_held=rental.usd(seconds),
            )
            if was_waiting:
                state.rentals.transition(
                    self._name,
                    "job",
                    now,
                    seconds,
                    job=order.key,
                    due=now + seconds,
                    payer=orders.payer(order.key),
                    boot_seconds=rental.boot_seconds or now - rental.created,
                )

    # A pod with a job.

    async def _follow_job(self, rental: Rental) -> float:
        state = self._state
        machine = await self._connect()
        order = state.orders.get(rental.job)
        if order is None:  # The job was cancelled.
            await self._checkpoints.cancel()
            await machine.stop()
            self._become_idle()
            return 0
        if self._started_key != order.key and state.now() < rental.due:
            await self._start_job(rental, order, machine)
        self._started_key = order.key
        progress = await machine.poll(order.key)
        if progress is None or state.now() >= rental.due:
            if progress is not None:
                await machine.stop()
            await self._finish_job(rental, order, machine)
            return 0
        if progress.stage == "training":
            self._checkpoints.fetch_if_due(order, machine)
        elif progress.stage == "evaluating":
            await self._checkpoints.cancel()
            await self._save_training(rental, order, machine)
        self._write_progress(order, progress)
        seconds = min(max(_MIN_JOB_POLL_SECONDS, (progress.seconds_left or 0) / 2), _MAX_JOB_POLL_SECONDS)
        return max(0.1, min(seconds, rental.due - state.now()))

    async def _start_job(self, rental: Rental, order: Order, machine: Machine) -> None:
        state = self._state
        bundle = state.orders.bundle(order.key)
        weights = state.orders.folder(order.key).weights
        if weights.is_dir():
            async with asyncio.timeout(rental.due - state.now()):  # No money is held for the time after that.
                was_sent = await machine.send_weights(order.key, weights)
            if not was_sent:
                bundle = bundle.model_copy(update={"weights_folder": weights})
                bundle = await asyncio.to_thread(bundle.with_inline_weights)
        await self._checkpoints.send(order, machine, rental.due - state.now())
        seconds_left = rental.due - state.now()
        if seconds_left > 0:
            async with asyncio.timeout(seconds_left):  # A bundle with a data set can take long to send.
                await machine.start(order.key, bundle, seconds_left)

    def _write_progress(self, order: Order, progress: Progress) -> None:
        if progress != order.progress and time.monotonic() - self._progress_written_at > _PROGRESS_WRITE_SECONDS:
            self._progress_written_at = time.monotonic()
            expected_end = self._state.now() + (progress.seconds_left or 0)
            self._state.orders.update(order.key, "running", progress=progress, expected_end=expected_end)

    async def _save_training(self, rental: Rental, order: Order, machine: Machine) -> None:
        """Fetch the outputs of a job that is evaluating, so that losing the pod cannot lose the training.

        A failure does not count against the pod, because some machines can fetch only a job that has ended.
        """
        state, orders = self._state, self._state.orders
        if self._save_tries >= _MAX_SAVE_TRIES or orders.has_saved_training(order.key):
            return
        self._save_tries += 1
        try:
            if not orders.bundle(order.key).trains:
                return
            with tempfile.TemporaryDirectory(dir=orders.folder(order.key).path) as scratch:
                draft = JobFolder(Path(scratch, "draft"))
                draft.path.mkdir()
                async with asyncio.timeout(rental.due - state.now()):
                    await machine.fetch(order.key, draft)
                read_trained(draft)  # This raises if the outputs do not record a finished training.
                with state.home.database.transaction():
                    current = orders.get(order.key)
                    if current and current.state == "running":
                        draft.path.rename(orders.saved_training(order.key).path)
        except Exception as error:
            log.info("training_not_saved", pod=self._name, job=order.key, cause=describe_error(error))
        if orders.get(order.key) is None:  # The job was cancelled, and the fetch may have created its folder again.
            orders.remove(order.key)

    async def _finish_job(self, rental: Rental, order: Order, machine: Machine) -> None:
        """Fetch the outputs of a job that has ended or was stopped, end its order, and free the pod."""
        state, orders = self._state, self._state.orders
        folder = orders.folder(order.key)
        await self._checkpoints.cancel()
        shutil.rmtree(folder.outputs, ignore_errors=True)
        await machine.fetch(order.key, folder)
        result = _read_result(folder)
        fault = None
        if result is None and state.now() >= rental.due:
            fault = self._deadline_fault(rental, order)
        with state.home.database.transaction():
            still_has_job = state.rentals.get(self._name).job == order.key
            if still_has_job and orders.update(order.key, "running", state="ended", fault=fault):
                if result and result.trained and not result.fault:
                    self._record_timing(rental, order, result.trained)
            elif orders.get(order.key) is None:  # The job was cancelled, and the fetch created its folder again.
                orders.remove(order.key)
            self._become_idle()
            self._retire_if_suspect(fault, result)

    def _record_timing(self, rental: Rental, order: Order, trained: Trained) -> None:
        """Record how long a whole job takes on this rung."""
        state = self._state
        seconds = state.now() - rental.since
        if order.checkpoint_folder:  # A job that resumed has spent part of its training time on another pod.
            seconds = max(seconds, trained.seconds)
        with contextlib.suppress(FileNotFoundError):
            bundle = state.orders.bundle(order.key)
            if bundle.task.limits.max_steps > _MOST_STEPS_OF_A_SMOKE_JOB:
                state.home.timings.add(state.provider, rental.rung.label, order.task, bundle.model.name, seconds)

    def _deadline_fault(self, rental: Rental, order: Order) -> Fault:
        """Return the fault of a job that was stopped at `rental.due`."""
        was_shortened_by_budget = rental.due - rental.since < order.max_seconds(self._state.config) - 1
        if was_shortened_by_budget:
            return self._state.orders.out_of_money_fault(order)
        return Fault(kind="infrastructure", message="the job ran past its time limit plus provider.overhead_minutes")

    def _retire_if_suspect(self, fault: Fault | None, result: Result | None) -> None:
        """Retire the pod if it may have caused its job's failure, so that the retry runs on another host."""
        if fault is None:
            fault = result.fault if result else Fault(kind="unexplained", message="the job's process died")
        if fault and fault.kind in ("infrastructure", "unexplained"):
            self._state.retire_failed_pod(self._name, fault.message)

    def _become_idle(self) -> None:
        self._last_needed_at = self._state.now()
        self._started_key = None
        self._save_tries = 0
        self._progress_written_at = -math.inf
        self._state.rentals.transition(self._name, "idle", self._last_needed_at)


def _read_result(folder: JobFolder) -> Result | None:
    try:
        return Result.model_validate_json(folder.result.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise BadHost("the pod sent a damaged result") from None
