"""Copies a job's checkpoints from its actor into the home. A copy that fails never harms the job."""

import asyncio
import tempfile
import threading
import time
from pathlib import Path

from trainwright import get_logger
from trainwright_ray.cluster import Cluster, checkpoint_in

_SECONDS_BETWEEN_COPIES = 5.0

log = get_logger("ray")


class CheckpointCopier:
    """Keeps the checkpoint in `folder` up to date for one job. Drafts are written in `scratch`."""

    def __init__(self, cluster: Cluster, key: str, folder: Path, scratch: Path) -> None:
        self._cluster = cluster
        self._key = key
        self._folder = folder
        self._scratch = scratch
        self._copied_number = 0
        self._copy_began = time.monotonic()
        self._copying: asyncio.Task[None] | None = None
        self._stopped = threading.Event()

    def copy_if_due(self) -> None:
        """Start a copy in the background, so that the job is still polled meanwhile."""
        is_copying = self._copying is not None and not self._copying.done()
        if not is_copying and time.monotonic() - self._copy_began >= _SECONDS_BETWEEN_COPIES:
            self._copy_began = time.monotonic()
            self._copying = asyncio.create_task(asyncio.to_thread(self._copy))

    async def copy_now(self) -> None:
        """Copy the latest checkpoint, after any copy that is under way."""
        if self._copying:
            await asyncio.wait([self._copying])
        await asyncio.to_thread(self._copy)

    def stop(self) -> None:
        """Abandon any copy that is under way, and make no more."""
        self._stopped.set()

    def _copy(self) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
                draft = checkpoint_in(Path(scratch))
                with draft.open("wb") as file:
                    number = self._cluster.download_checkpoint(self._key, file, self._copied_number, self._stopped)
                if number != self._copied_number and not self._stopped.is_set():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    draft.replace(checkpoint_in(self._folder))
                    self._copied_number = number
        except Exception as error:
            log.info("checkpoint_not_fetched", job=self._key, cause=repr(error))
