"""The queue's worker, which takes requests to a provider and stores their results."""

import asyncio
import contextlib
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import tenacity

from trainwright.disk import link_tree
from trainwright.errors import InfrastructureFault, TrainwrightError
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.folder import ADAPTER, DEV_TRANSCRIPTS, TRAINED, TRANSCRIPTS
from trainwright.jobs.requests import eval_key
from trainwright.jobs.result import Fault, Result, Trained
from trainwright.jobs.weights import hash_weights
from trainwright.log import get_logger, redact
from trainwright.scheduler.provider import Handle, Provider
from trainwright.store.home import Home
from trainwright.store.queue import Claim

POLL_SECONDS = 0.05
RENEW_SECONDS = 1.0
RETRY_WAITS = (0.25, 0.5, 1, 2, 4, 8)
"""The seconds between the tries of a failing `poll` or `collect`. Giving up on either loses a job's training."""
_POLLS_A_SECOND = 200

_T = TypeVar("_T")
log = get_logger("worker")


def poll_seconds(pollers: int) -> float:
    """Return the time between two polls of one request. It grows with their number, so that the total cost does not."""
    return max(POLL_SECONDS, pollers / _POLLS_A_SECOND)


class Worker:
    """Serves the queue of one provider.

    Any command that waits for a job starts an `embedded` worker. Such a worker serves only while no other worker does,
    and takes only the requests that someone is waiting for.
    """

    def __init__(self, home: Home, provider: Provider, *, embedded: bool, capacity: int | None = None) -> None:
        self._home = home
        self._queue = home.queue
        self._provider = provider
        self._embedded = embedded
        self._capacity = provider.limit_machines(capacity) if capacity else provider.capacity()
        self._id = uuid.uuid4().hex
        self._active: dict[asyncio.Task[None], Claim] = {}
        self.finished = 0
        """The number of attempts that have ended. A training and the evaluation that follows it count as one."""

    async def serve(self, *, once: bool = False, adopt_episodes: Callable[[], bool] = lambda: False) -> None:
        """Work until cancelled, or with `once` until the queue is empty.

        `adopt_episodes` is called regularly, and returns whether episodes are under way that may add to the queue.
        """
        provider_name, renewed, may_claim = self._provider.name, -RENEW_SECONDS, False
        try:
            await self._cancel_leftovers()
            while True:
                if time.monotonic() - renewed >= RENEW_SECONDS:
                    may_claim = self._queue.renew_worker(self._id, provider_name, standby=self._embedded)
                    renewed = time.monotonic()
                    adopt_episodes()
                self._check_active()
                if may_claim:
                    self._fill_capacity()
                if once and not self._active and not self._queue.unfinished(provider_name) and not adopt_episodes():
                    return
                await asyncio.sleep(POLL_SECONDS)
        finally:
            await self._shut_down()

    def _fill_capacity(self) -> None:
        while len(self._active) < self._capacity:
            claim = self._queue.claim(self._id, self._provider.name, only_wanted=self._embedded)
            if claim is None:
                return
            self._active[asyncio.create_task(self._attempt(claim))] = claim

    def _check_active(self) -> None:
        """Forget the attempts that have ended, and cancel those that nobody is waiting for any more."""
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

    async def _shut_down(self) -> None:
        for task in self._active:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._active, return_exceptions=True)
        for claim in self._active.values():
            self._queue.release(claim)
        self._queue.remove_worker(self._id)
        await self._cancel_leftovers()
        await self._provider.close()

    async def _attempt(self, claim: Claim) -> None:
        began, handle = time.monotonic(), None
        log.info("job_claimed", job=claim.provider_key)
        try:
            # A provider starts each key only once, so this call also takes over the job of a worker that died.
            handle = await self._provider.start(await self._bundle_to_send(claim), claim.provider_key)
            await self._follow(claim, handle)
            if not self._queue.holds(claim):
                return
            result = await _with_retries(self._collect, claim, handle)
        except asyncio.CancelledError:
            if handle is not None:
                await self._let_go(claim, handle, began)
            raise
        except Exception as error:
            log.exception("provider_failed", job=claim.provider_key)
            cause = error if isinstance(error, TrainwrightError) else repr(error)
            message = redact(f"the {self._provider.name} provider failed: {cause}")
            result = Result(fault=Fault(kind="infrastructure", message=message))
        await self._store(claim, handle, result, began)

    async def _bundle_to_send(self, claim: Claim) -> Bundle:
        bundle = claim.bundle
        if bundle.trains and not self._provider.simulated:
            bundle = bundle.model_copy(update={"checkpoint_folder": self._home.checkpoint_folder(claim.key)})
        if self._only_trains(claim):
            return bundle.model_copy(update={"items": ()})
        if bundle.adapter_of is None or self._provider.simulated:
            return bundle
        bundle = bundle.model_copy(update={"weights_folder": self._home.job_folder(bundle.adapter_of) / ADAPTER})
        return bundle if self._provider.transfers_weights else await asyncio.to_thread(bundle.with_inline_weights)

    def _only_trains(self, claim: Claim) -> bool:
        return claim.then_evaluate is not None and not self._provider.evaluates_after_training

    async def _follow(self, claim: Claim, handle: Handle) -> None:
        """Copy a job's progress to the queue until the job ends or another worker takes it over."""
        reported = None
        while True:
            progress = await _with_retries(self._provider.poll, handle)
            if progress is None or not self._queue.holds(claim):
                return
            if progress != reported:
                self._queue.report_progress(claim, progress)
                reported = progress
            await asyncio.sleep(poll_seconds(len(self._active)))

    async def _collect(self, claim: Claim, handle: Handle) -> Result:
        """Bring a job's outputs into the home, and check that they are complete."""
        folder = self._home.job_folder(claim.key)
        shutil.rmtree(folder, ignore_errors=True)  # It may hold the files of an earlier attempt.
        folder.mkdir(parents=True)
        result = await self._provider.collect(handle, folder)
        scores = result.scores or ()
        if not result.fault and (scores or not self._only_trains(claim)):
            has_all_scores = len(scores) == len(claim.bundle.items) and all(0 <= score <= 1 for score in scores)
            if not has_all_scores:
                message = f"the {self._provider.name} provider did not return a score for each item"
                result = Result(fault=Fault(kind="infrastructure", message=message), cost_usd=result.cost_usd)
        if claim.bundle.trains and not self._provider.simulated:
            result = await _with_checked_weights(result, folder)
        return result

    async def _store(self, claim: Claim, handle: Handle | None, result: Result, began: float) -> None:
        result = result.model_copy(update={"simulated": self._provider.simulated})
        if claim.then_evaluate and result.scores:
            link_transcripts(self._home, claim.key, eval_key(claim.then_evaluate, claim.key, result))
        if not self._queue.finish(claim, result, time.monotonic() - began):
            return
        if result.trained or (result.fault and result.fault.kind == "job"):
            shutil.rmtree(self._home.checkpoint_folder(claim.key), ignore_errors=True)
        evaluation_follows = claim.then_evaluate and not result.fault and not result.scores
        if not evaluation_follows:
            self.finished += 1
        log.info("job_ended", job=claim.provider_key, score=result.mean, fault=result.fault and result.fault.message)
        if handle is not None:
            await self._cancel(handle)

    async def _let_go(self, claim: Claim, handle: Handle, began: float) -> None:
        """Store a job that has finished, leave one running that another process waits for, and stop any other."""
        if self._home.database.is_blocked or not self._queue.holds(claim):
            return  # While the home is blocked, waiters cannot renew their leases, but they still want the job.
        with contextlib.suppress(Exception):
            if await self._provider.poll(handle) is None:
                await self._store(claim, handle, await self._collect(claim, handle), began)
                return
        if not self._queue.is_wanted(claim.key):
            await self._cancel(handle)

    async def _cancel_leftovers(self) -> None:
        """Free whatever the provider still holds for requests that have ended."""
        try:
            held = await self._provider.recover()
        except Exception:
            log.exception("recover_failed")
            return
        for provider_key, handle in held.items():
            if provider_key not in self._queue.unfinished(self._provider.name):
                await self._cancel(handle)

    async def _cancel(self, handle: Handle) -> None:
        try:
            await self._provider.cancel(handle)
        except Exception:
            log.exception("cancel_failed")  # The next call of _cancel_leftovers tries again.


def link_transcripts(home: Home, train_key: str, evaluation_key: str) -> None:
    """Give an evaluation's folder the transcripts that were written in the same visit as the training."""
    for name in (TRANSCRIPTS, DEV_TRANSCRIPTS):
        link_tree(home.job_folder(train_key), home.job_folder(evaluation_key), name)


async def _with_checked_weights(result: Result, folder: Path) -> Result:
    """Return a training's result, in which `trained` is set only if the weights can be used.

    A runner that crashed during the evaluation leaves no result, but its weights and their record are still there.
    """
    trained = result.trained
    if trained is None and result.fault and (folder / TRAINED).exists():
        trained = Trained.model_validate_json((folder / TRAINED).read_bytes())
    if trained is None:
        return result
    stored_hash = await asyncio.to_thread(hash_weights, folder / ADAPTER)
    if trained.weights is None:  # The provider does not use our runner.
        trained = trained.model_copy(update={"weights": stored_hash})
    if result.fault and (trained.weights != stored_hash or stored_hash is None):
        return result.model_copy(update={"trained": None})
    if trained.weights != stored_hash and not result.scores:
        raise InfrastructureFault("the trained weights did not arrive whole")
    return result.model_copy(update={"trained": trained})


async def _with_retries(function: Callable[..., Awaitable[_T]], *arguments: object) -> _T:
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Exception),
        stop=tenacity.stop_after_attempt(len(RETRY_WAITS) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_WAITS)),
        reraise=True,
    )
    return await retrying(function, *arguments)
