"""Takes jobs from the queue to a provider, and their results back."""

import asyncio
import contextlib
import shutil
import time
import uuid

from trainwright.errors import TrainwrightError
from trainwright.jobs.bundle import Bundle, Fault, Result
from trainwright.jobs.provider import Handle, Provider
from trainwright.jobs.weights import pack_adapter
from trainwright.log import get_logger, redact
from trainwright.store.home import Home
from trainwright.store.queue import Claim

POLL_SECONDS = 0.05
RENEW_SECONDS = 1.0
_POLLS_A_SECOND = 200

log = get_logger("worker")


def poll_seconds(pollers: int) -> float:
    """Many jobs are each polled less often, so that polling costs the same at any size."""
    return max(POLL_SECONDS, pollers / _POLLS_A_SECOND)


class Worker:
    """An `embedded` worker serves only while no other does, and only jobs that someone waits for."""

    def __init__(self, home: Home, provider: Provider, *, embedded: bool, capacity: int | None = None) -> None:
        self._home, self._queue, self._provider, self._embedded = home, home.queue, provider, embedded
        self._capacity = min(provider.capacity(), capacity or provider.capacity())
        self._id = uuid.uuid4().hex
        self._active: dict[asyncio.Task[None], Claim] = {}
        self.finished = 0

    async def serve(self, *, once: bool = False) -> None:
        """Work until cancelled, or with `once` until no job is left."""
        name, renewed, on_duty = self._provider.name, -RENEW_SECONDS, False
        try:
            await self._sweep()
            while True:
                if time.monotonic() - renewed >= RENEW_SECONDS:
                    on_duty = self._queue.report_for_duty(self._id, name, standby=self._embedded)
                    renewed = time.monotonic()
                self._tend()
                while on_duty and len(self._active) < self._capacity:
                    if not (claim := self._queue.claim(self._id, name, only_wanted=self._embedded)):
                        break
                    self._active[asyncio.create_task(self._attend(claim))] = claim
                if once and not self._active and not self._queue.in_hand(name):
                    return
                await asyncio.sleep(POLL_SECONDS)
        finally:
            for task in self._active:
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*self._active, return_exceptions=True)
            for claim in self._active.values():
                self._queue.release(claim)
            self._queue.retire(self._id)
            await self._sweep()
            await self._provider.close()

    def _tend(self) -> None:
        abandoned = self._queue.abandoned(self._id) if self._active else set()
        for task, claim in list(self._active.items()):
            if task.done():
                del self._active[task]
                if task.cancelled():
                    self._queue.release(claim)
                else:
                    task.result()
            elif not task.cancelling() and claim.key in abandoned:
                task.cancel()

    async def _attend(self, claim: Claim) -> None:
        began, handle = time.monotonic(), None
        log.info("job_claimed", job=claim.name)
        try:
            # Starting is idempotent, so this also takes over the job of a worker that died.
            handle = await self._provider.start(await self._whole(claim.bundle), claim.name)
            shown = None
            while (progress := await self._provider.poll(handle)) is not None:
                if not self._queue.holds(claim):
                    return
                if progress != shown:
                    self._queue.note(claim, shown := progress)
                await asyncio.sleep(poll_seconds(len(self._active)))
            if not self._queue.holds(claim):
                return
            result = await self._collect(claim, handle)
        except asyncio.CancelledError:
            if handle is not None:
                await self._let_go(claim, handle, began)
            raise
        except Exception as error:
            log.exception("provider_failed", job=claim.name)
            cause = error if isinstance(error, TrainwrightError) else repr(error)
            result = _infrastructure(f"the {self._provider.name} provider failed: {cause}")
        await self._record(claim, handle, result, began)

    async def _whole(self, bundle: Bundle) -> Bundle:
        if bundle.adapter_of is None or self._provider.simulated:
            return bundle
        files = await asyncio.to_thread(pack_adapter, self._home.job_folder(bundle.adapter_of) / "adapter")
        return bundle.model_copy(update={"adapter": files})

    async def _collect(self, claim: Claim, handle: Handle) -> Result:
        folder = self._home.job_folder(claim.key)
        shutil.rmtree(folder, ignore_errors=True)  # An earlier attempt's files.
        folder.mkdir(parents=True)
        result = await self._provider.collect(handle, folder)
        scores = result.scores or ()
        if not result.fault and (len(scores) != len(claim.bundle.items) or not all(0 <= s <= 1 for s in scores)):
            return _infrastructure(f"the {self._provider.name} provider did not return a score for each item")
        return result

    async def _record(self, claim: Claim, handle: Handle | None, result: Result, began: float) -> None:
        result = result.model_copy(update={"simulated": self._provider.simulated})
        if self._queue.finish(claim, result, time.monotonic() - began):
            self.finished += 1
            log.info("job_ended", job=claim.name, score=result.mean, fault=result.fault and result.fault.message)
            if handle is not None:
                await self._cancel(handle)

    async def _let_go(self, claim: Claim, handle: Handle, began: float) -> None:
        """Keep what has finished, leave running what another process waits for, and stop the rest."""
        if not self._queue.holds(claim):
            return
        with contextlib.suppress(Exception):
            if await self._provider.poll(handle) is None:
                await self._record(claim, handle, await self._collect(claim, handle), began)
                return
        if not self._queue.is_wanted(claim.key):
            await self._cancel(handle)

    async def _sweep(self) -> None:
        """Free what the provider still holds for jobs that have ended."""
        try:
            held = await self._provider.recover()
        except Exception:
            log.exception("recover_failed")
            return
        for name, handle in held.items():
            if name not in self._queue.in_hand(self._provider.name):
                await self._cancel(handle)

    async def _cancel(self, handle: Handle) -> None:
        try:
            await self._provider.cancel(handle)
        except Exception:
            log.exception("cancel_failed")  # The next sweep tries again.


def _infrastructure(message: str) -> Result:
    return Result(fault=Fault(kind="infrastructure", message=redact(message)))
