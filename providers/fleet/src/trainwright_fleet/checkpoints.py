"""Copies a job's checkpoint between its pod and the home. A copy that fails or hangs never harms the job."""

import asyncio
import math
import tempfile
from pathlib import Path

from trainwright import get_logger
from trainwright_fleet.backend import Machine
from trainwright_fleet.orders import Order
from trainwright_fleet.state import PoolState, describe_error

_SECONDS_BETWEEN_FETCHES = 30
_SHARE_OF_TIME_FOR_SENDING = 0.25
"""The share of the job's overhead that sending may use. The rest is needed for loading and evaluation."""

log = get_logger("fleet")


class CheckpointCopier:
    """Copies the checkpoints of one pod's jobs, one at a time."""

    def __init__(self, state: PoolState, pod: str) -> None:
        self._state = state
        self._pod = pod
        self._fetching: asyncio.Task[None] | None = None
        self._fetch_began = -math.inf

    async def send(self, order: Order, machine: Machine, seconds_left: float) -> None:
        """Send the home's checkpoint, if there is one, to a job that is about to start and has `seconds_left`."""
        checkpoint = self._state.orders.checkpoint(order)
        seconds = _SHARE_OF_TIME_FOR_SENDING * min(seconds_left, 60 * self._state.config.overhead_minutes)
        try:
            if checkpoint and checkpoint.exists():
                async with asyncio.timeout(seconds):
                    await machine.send_checkpoint(order.key, checkpoint)
        except Exception as error:
            log.warning("a checkpoint could not be sent", pod=self._pod, job=order.key, cause=describe_error(error))

    def fetch_if_due(self, order: Order, machine: Machine) -> None:
        """Start fetching a training job's checkpoint in the background, so that the job is still polled meanwhile."""
        now = self._state.now()
        checkpoint = self._state.orders.checkpoint(order)
        is_fetching = self._fetching is not None and not self._fetching.done()
        if checkpoint and not is_fetching and now - self._fetch_began >= _SECONDS_BETWEEN_FETCHES:
            self._fetch_began = now
            self._fetching = asyncio.create_task(self._fetch(order.key, machine, checkpoint))

    async def wait(self, seconds: float) -> None:
        """Give a fetch that is under way this long to finish."""
        if self._fetching:
            await asyncio.wait([self._fetching], timeout=seconds)

    async def cancel(self) -> None:
        """End any fetch that is under way. The home keeps the last checkpoint that arrived whole."""
        fetching, self._fetching = self._fetching, None
        if fetching and fetching.cancel():
            await asyncio.wait([fetching])

    async def _fetch(self, key: str, machine: Machine, checkpoint: Path) -> None:
        orders = self._state.orders
        try:
            with tempfile.TemporaryDirectory(dir=orders.folder(key).path) as scratch:
                draft = Path(scratch, checkpoint.name)
                if not await machine.fetch_checkpoint(key, draft):
                    return
                order = orders.get(key)
                if order and order.state == "running":  # Otherwise the worker may have removed the folder for good.
                    checkpoint.parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(checkpoint)
        except Exception as error:
            log.info("checkpoint_not_fetched", pod=self._pod, job=key, cause=describe_error(error))
