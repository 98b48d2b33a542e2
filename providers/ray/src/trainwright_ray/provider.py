"""The provider, which makes the cluster's blocking calls in threads."""

import asyncio
import functools
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainwright import Bundle, Check, Handle, JobFolder, Progress, Provider, Result, Table
from trainwright_fleet import pack_kit, unpack_outputs
from trainwright_ray.checkpoints import CheckpointCopier
from trainwright_ray.cluster import Cluster
from trainwright_ray.config import RayConfig

_POLL_SECONDS = 0.5
"""The cluster is asked about a job at most this often."""


class RayProvider(Provider):
    """Runs each bundle as a Ray task. The nodes need no shared file system."""

    name = "ray"
    Config = RayConfig
    evaluates_after_training = False
    transfers_weights = True

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config, folder)
        self._last_polls: dict[str, tuple[float, Progress | None]] = {}
        self._copiers: dict[str, CheckpointCopier] = {}

    def capacity(self) -> int:
        return int(self.config.max_jobs)

    async def start(self, bundle: Bundle, key: str) -> Handle:
        kit = await asyncio.to_thread(pack_kit, bundle, self.config.python)
        await asyncio.to_thread(self._cluster.launch, key, bundle, kit)
        if bundle.checkpoint_folder and key not in self._copiers:
            self._copiers[key] = CheckpointCopier(self._cluster, key, bundle.checkpoint_folder, scratch=self.folder)
        return {"key": key}

    async def poll(self, handle: Handle) -> Progress | None:
        key = handle["key"]
        polled_at, progress = self._last_polls.get(key, (-_POLL_SECONDS, None))
        if time.monotonic() - polled_at >= _POLL_SECONDS:
            progress = await asyncio.to_thread(self._cluster.progress, key)
            self._last_polls[key] = (time.monotonic(), progress)
        if progress and progress.stage == "training" and key in self._copiers:
            self._copiers[key].copy_if_due()
        return progress

    async def collect(self, handle: Handle, folder: Path) -> Result:
        key = handle["key"]
        try:
            result = await asyncio.to_thread(self._download, key, folder)
        except Exception:
            await self._copy_last_checkpoint(key)
            raise
        if result.fault and not result.trained:
            await self._copy_last_checkpoint(key)
        self._stop_copying(key)
        return result

    async def cancel(self, handle: Handle) -> None:
        self._last_polls.pop(handle["key"], None)
        self._stop_copying(handle["key"])
        await asyncio.to_thread(self._cluster.cancel, handle["key"])

    async def recover(self) -> Mapping[str, Handle]:
        return {key: {"key": key} for key in await asyncio.to_thread(self._cluster.job_keys)}

    async def close(self) -> None:
        for key in list(self._copiers):
            self._stop_copying(key)

    async def diagnose(self, bundles: Sequence[Bundle], *, quick: bool) -> Sequence[Check]:
        await asyncio.to_thread(self._cluster.check_room_for, bundles[0])
        return [Check("cluster", True, f"Ray at {self.config.address} has a node for a job")]

    async def _copy_last_checkpoint(self, key: str) -> None:
        """Copy the checkpoint of a job that failed. Its actor has the checkpoint even if its node is lost."""
        if copier := self._copiers.get(key):
            await copier.copy_now()

    def _stop_copying(self, key: str) -> None:
        if copier := self._copiers.pop(key, None):
            copier.stop()

    @functools.cached_property
    def _cluster(self) -> Cluster:
        # Each home has a Ray namespace of its own, which is stored as the name of an empty file.
        self.folder.mkdir(parents=True, exist_ok=True)
        if not any(self.folder.glob("trainwright-*")):
            (self.folder / f"trainwright-{uuid.uuid4().hex}").touch()
        namespace = min(self.folder.glob("trainwright-*")).name
        return Cluster(self.config, namespace, scratch=self.folder)

    def _download(self, key: str, target: Path) -> Result:
        cluster = self._cluster
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            job = JobFolder(Path(scratch))
            archive = Path(scratch, "outputs.tar")
            cluster.download_outputs(key, archive)
            unpack_outputs(archive, job)
            return job.collect(target)
