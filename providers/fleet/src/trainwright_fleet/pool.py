"""The pool's control loop.

One process of a home runs the loop at a time. When that process ends, the next one continues from the records.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from trainwright import get_logger
from trainwright_fleet.autoscaler import Autoscaler
from trainwright_fleet.backend import Throttled
from trainwright_fleet.reconcile import APPEAR_SECONDS, reconcile
from trainwright_fleet.state import PoolState, describe_error
from trainwright_fleet.supervisor import PodSupervisor

_TICK_SECONDS = 5
_BACKOFF_SECONDS = 15
_MAX_THROTTLE_SECONDS = 300
_DELETION_POLL_SECONDS = 2
# The time between two listings: while pods are starting or ending, while they are not, and while there are none.
_CHANGING_LIST_SECONDS = 10
_STEADY_LIST_SECONDS = 30
_EMPTY_LIST_SECONDS = 300

log = get_logger("fleet")


class Pool:
    """Keeps the records in step with the cloud, rents pods, and runs a supervisor for each pod."""

    def __init__(self, state: PoolState, autoscaler: Autoscaler) -> None:
        self._state = state
        self._autoscaler = autoscaler

    async def run(self) -> None:
        """Run the loop until it is cancelled."""
        state = self._state
        supervisors: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                async with self._surviving_cloud_errors():
                    await self._reconcile_if_due()
                    await self._autoscaler.scale_up()
                self._autoscaler.fail_unservable_orders()
                for name in [name for name, task in supervisors.items() if task.done()]:
                    supervisors.pop(name).result()
                for rental in state.rentals.live():
                    if rental.usable and rental.name not in supervisors:
                        supervisors[rental.name] = asyncio.create_task(PodSupervisor(state, rental.name).run())
                await state.backend.clock.sleep(_TICK_SECONDS)
        finally:
            for task in supervisors.values():
                task.cancel()
            await asyncio.gather(*supervisors.values(), return_exceptions=True)

    async def shut_down(self, *, all_pods: bool, is_leader: bool) -> None:
        """Delete the pods that no job needs, or `all_pods`, and wait until a listing confirms that they are gone.

        `is_leader` says that no other process is running the pool.
        """
        state = self._state
        if all_pods:
            async with self._surviving_cloud_errors():
                await reconcile(state)
        if all_pods and is_leader:
            busy = [rental for rental in state.rentals.live() if rental.state == "job"]
            await asyncio.gather(*(PodSupervisor(state, rental.name).fetch_finished_work() for rental in busy))
        jobs_are_waiting = bool(state.orders.waiting())
        for rental in state.rentals.live():
            if all_pods or not (state.orders.get(rental.job) or jobs_are_waiting):
                state.rentals.retire(rental.name, "the pod was shut down", state.now())
        deadline = state.now() + APPEAR_SECONDS + _MAX_THROTTLE_SECONDS
        while state.now() < deadline and self._has_ending_pods():
            async with self._surviving_cloud_errors():
                await reconcile(state)
            if self._has_ending_pods():
                await state.backend.clock.sleep(_DELETION_POLL_SECONDS)

    def _has_ending_pods(self) -> bool:
        return any(rental.state == "ending" for rental in self._state.rentals.live())

    async def _reconcile_if_due(self) -> None:
        live = self._state.rentals.live()
        if any(rental.state in ("boot", "ending") or rental.ends for rental in live):
            interval = _CHANGING_LIST_SECONDS
        elif live:
            interval = _STEADY_LIST_SECONDS
        else:
            interval = _EMPTY_LIST_SECONDS
        if self._state.now() - self._state.listed_at >= interval:
            await reconcile(self._state)

    @contextlib.asynccontextmanager
    async def _surviving_cloud_errors(self) -> AsyncIterator[None]:
        """Wait after a failed call to the cloud instead of raising, because nothing else would delete the pods."""
        clock = self._state.backend.clock
        try:
            yield
        except Throttled as error:
            await clock.sleep(min(max(error.seconds, 1), _MAX_THROTTLE_SECONDS))
        except Exception as error:
            self._autoscaler.record_error(error)
            log.warning("the cloud failed", cause=describe_error(error))
            await clock.sleep(_BACKOFF_SECONDS)
