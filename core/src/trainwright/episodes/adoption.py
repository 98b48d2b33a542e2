"""The work of `trainwright worker`: serving the queue, and finishing the detached episodes whose process has ended."""

import asyncio
import contextlib

from trainwright.episodes.clients import finish_submitted
from trainwright.episodes.services import Services
from trainwright.jobs.result import Progress
from trainwright.log import get_logger
from trainwright.records.episode import Episode
from trainwright.scheduler.worker import Worker
from trainwright.store.detached import Handover

log = get_logger("worker")


async def work(services: Services, *, once: bool, capacity: int | None) -> int:
    """Serve the queue until cancelled, or with `once` until nothing is left. Returns how many attempts finished."""
    worker = Worker(services.home, services.jobs.provider, embedded=False, capacity=capacity)
    adopter = _Adopter(services)
    try:
        await worker.serve(once=once, adopt_episodes=adopter.adopt)
    finally:
        await adopter.close()
    return worker.finished


class _Adopter:
    """Finishes each episode under the settings that it began with. A worker tries an episode only once."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._finishing: dict[str, asyncio.Task[None]] = {}
        self._tried: set[str] = set()

    def adopt(self) -> bool:
        """Start finishing the episodes that have lost their process, and return whether any is under way."""
        detached = self._services.home.detached
        for id, handover in detached.handovers():
            if id in self._tried or handover.provider != self._services.settings.provider.type:
                continue
            with contextlib.suppress(TimeoutError), contextlib.ExitStack() as stack:
                if record := stack.enter_context(detached.claim(id)):
                    self._tried.add(id)
                    self._finishing[id] = asyncio.create_task(self._finish(record, handover, stack.pop_all()))
        return bool(self._finishing)

    async def close(self) -> None:
        tasks = list(self._finishing.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _finish(self, record: Episode, handover: Handover, claim: contextlib.ExitStack) -> None:
        try:
            with claim:
                status = (await self._finish_with_its_settings(record, handover)).status
            self._services.on_progress(record.id, Progress(stage=f"{record.id} ended as {status}"))
        except Exception as error:  # One episode must not stop the worker.
            log.warning(f"{record.id} could not be finished", cause=str(error))
        finally:
            del self._finishing[record.id]

    async def _finish_with_its_settings(self, record: Episode, handover: Handover) -> Episode:
        ours = self._services
        settings = handover.settings_for(ours.settings)
        services = Services(settings, ours.registry, ours.on_progress, handover.unsafe_no_sandbox, ours.jobs.provider)
        try:
            return await finish_submitted(services, record)
        finally:
            await services.close()
