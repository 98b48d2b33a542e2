"""The provider, which gives each job to a host and follows it in the background."""

import asyncio
import functools
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainwright import (
    Bundle,
    Check,
    ConfigError,
    Handle,
    InfrastructureFault,
    Progress,
    Provider,
    Result,
    Table,
    write_atomically,
)
from trainwright_fleet import check_remote_access, hub_token
from trainwright_ssh.config import SshConfig
from trainwright_ssh.hosts import Hosts, describe
from trainwright_ssh.job import RemoteJob


class SshProvider(Provider):
    """Runs jobs on the user's own machines. A job outlives its connection and its controller."""

    name = "ssh"
    Config = SshConfig
    config: SshConfig
    evaluates_after_training = False
    transfers_weights = True

    def __init__(self, config: Table | None, folder: Path) -> None:
        super().__init__(config, folder)
        self._supervised: dict[str, tuple[RemoteJob, Bundle, asyncio.Task[None]]] = {}
        self._placing = asyncio.Lock()
        """Lets jobs choose their devices one after another."""

    def capacity(self) -> int:
        if not self.config.hosts:
            raise ConfigError('the ssh provider needs hosts: set provider.hosts, for example to ["my-gpu-box"]')
        if not shutil.which("ssh"):
            raise ConfigError("the ssh provider needs the program `ssh`: install OpenSSH's client")
        hub_token(self.config.send_hf_token)
        return self.config.max_jobs

    async def start(self, bundle: Bundle, key: str) -> Handle:
        """Wait for a host with free devices, and start the job there. Raises InfrastructureFault if no host suits."""
        if key not in self._supervised:
            job = self._job(key)
            while not job.host:
                async with self._placing:
                    if not await job.place(bundle):
                        await asyncio.sleep(self.config.poll_seconds)
            self._supervised[key] = (job, bundle, asyncio.create_task(job.supervise(bundle)))
        return {"key": key}

    async def poll(self, handle: Handle) -> Progress | None:
        key = handle["key"]
        if key not in self._supervised:
            if self._job(key).has_ended:
                return None
            raise InfrastructureFault("the job was cancelled, or has to be started again by this process")
        job, _, supervising = self._supervised[key]
        if supervising.done():
            supervising.result()
        return None if job.has_ended else job.progress

    async def collect(self, handle: Handle, folder: Path) -> Result:
        return self._job(handle["key"]).collect(folder)

    async def cancel(self, handle: Handle) -> None:
        job, bundle = self._job(handle["key"]), await self._stop_supervising(handle["key"])
        try:
            await job.cancel(bundle)
        except OSError as error:
            advice = "The next command that runs a job will try again"
            self._hosts.warn_once(f"a job on {job.host} could not be removed", f"{describe(error)}. {advice}")

    async def recover(self) -> Mapping[str, Handle]:
        return {path.name: {"key": path.name} for path in (self.folder / "jobs").glob("*")}

    async def close(self) -> None:
        for key in list(self._supervised):
            await self._stop_supervising(key)
        if "_hosts" in vars(self):
            await self._hosts.close()

    async def diagnose(self, bundles: Sequence[Bundle], *, quick: bool) -> Sequence[Check]:
        if quick:  # Nothing is rented, so a job's own start finds any problem at no cost.
            return ()
        try:
            checks = await asyncio.gather(*(self._hosts.diagnose(host, bundles) for host in self.config.hosts))
        finally:
            await self._hosts.close()
        on_the_hub = [bundle for bundle in bundles if not bundle.model.is_folder]  # A host may have the same folder.
        access = await asyncio.to_thread(check_remote_access, on_the_hub, sends_token=self.config.send_hf_token)
        return [*checks, *access]

    async def _stop_supervising(self, key: str) -> Bundle | None:
        if key not in self._supervised:
            return None
        _, bundle, supervising = self._supervised.pop(key)
        supervising.cancel()
        await asyncio.gather(supervising, return_exceptions=True)
        return bundle

    def _job(self, key: str) -> RemoteJob:
        return RemoteJob(self.folder / "jobs" / key, f"{self._home_id}-{key}", self._hosts, self.config)

    @functools.cached_property
    def _hosts(self) -> Hosts:
        return Hosts(self.config, hub_token(self.config.send_hf_token))

    @functools.cached_property
    def _home_id(self) -> str:
        """A random name that tells this home's jobs from those of the user's other homes."""
        if not any(self.folder.glob("home-*")):
            write_atomically(self.folder / f"home-{secrets.token_hex(6)}", "")
        return min(self.folder.glob("home-*")).name
