"""Takes one job through its life on a host, whatever happens to the connection or the host meanwhile."""

import asyncio
import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from trainwright import Bundle, Fault, JobFolder, Progress, Result, get_logger, write_atomically
from trainwright_fleet import BadHost
from trainwright_ssh.config import SshConfig
from trainwright_ssh.connection import Connection
from trainwright_ssh.hosts import Hosts, describe

_SECONDS_BETWEEN_CHECKPOINTS = 30
_LONGEST_TRY_SECONDS = 60
"""No failed call counts as longer than this, because the rest of the time this machine was probably asleep."""

log = get_logger("ssh")


class RemoteJob:
    """A job's record in the home, which is a folder with the name of its host and, in the end, its outputs.

    `name` is the job's name on the host, which differs between homes.
    """

    def __init__(self, folder: Path, name: str, hosts: Hosts, config: SshConfig) -> None:
        self._folder = JobFolder(folder)
        self._host_file = folder / "host"
        self._fetched = folder / "fetched"
        """Exists once the outputs are in the home. It holds the reason if the job ended through the host's fault."""
        self._collected = folder / "collected"
        self._name = name
        self._hosts = hosts
        self._config = config
        self._checkpoint_fetched_at = time.monotonic()
        self.progress = Progress(stage="starting")

    @property
    def host(self) -> str | None:
        return self._host_file.read_text() if self._host_file.exists() else None

    @property
    def has_ended(self) -> bool:
        return self._fetched.exists()

    @property
    def _connection(self) -> Connection:
        assert self.host
        return self._hosts.connection(self.host)

    async def place(self, bundle: Bundle) -> bool:
        """Try to start the job on a host with free devices, and return whether a host now has it."""
        host = await self._hosts.with_room_for(bundle)
        if host is None:
            return False
        # The record comes first, so that a controller that is killed now never leaves a job that nobody knows of.
        write_atomically(self._host_file, host)
        try:
            await self._send(bundle)
            if await self._hosts.launch(host, self._name, bundle):
                return True
        except OSError:  # The job may have started, which `supervise` will find out.
            return True
        except BadHost as error:
            self._hosts.avoid(host, error)
        except asyncio.CancelledError:
            with contextlib.suppress(OSError, BadHost):
                await self._remove()
            raise
        with contextlib.suppress(OSError):
            await self._remove()
        return self.host is not None

    async def supervise(self, bundle: Bundle) -> None:
        """Follow the job until its outputs are in the home, or its host is lost."""
        silent_seconds = 0.0
        while not self.has_ended:
            began = time.monotonic()
            try:
                await self._take_next_step(bundle)
                silent_seconds = 0.0
            except (OSError, BadHost) as error:
                warning = f"{self.host} does not answer, and its job is waited for: {describe(error)}"
                self.progress = self.progress.model_copy(update={"warning": warning})
                silent_seconds += min(time.monotonic() - began, _LONGEST_TRY_SECONDS) + self._config.poll_seconds
                if silent_seconds > 60 * self._config.lost_minutes:
                    await self._give_up_unless_offline(error)
                    silent_seconds = 0.0
            if not self.has_ended:
                await asyncio.sleep(self._config.poll_seconds)

    def collect(self, target: Path) -> Result:
        result = self._folder.collect(target)
        self._collected.touch()
        reason = self._fetched.read_text()
        return Result(fault=Fault(kind="infrastructure", message=f"{self.host}: {reason}")) if reason else result

    async def cancel(self, bundle: Bundle | None) -> None:
        """End the job and delete its files on the host. The home keeps its checkpoint, or its uncollected result."""
        if self.host and not self.has_ended:
            with contextlib.suppress(BadHost):
                answer = await self._connection.ask("follow", self._name)
                if answer["state"] == "ended":
                    await self._fetch_outputs(bundle, answer["reason"])
                else:
                    await self._fetch_checkpoint(bundle)
        is_uncollected = self.has_ended and self._folder.result.exists() and not self._collected.exists()
        await self._remove(keep_record=is_uncollected)

    async def _remove(self, *, keep_record: bool = False) -> None:
        """Delete the job on its host and then in the home. If the host is silent, the record stays for a later try."""
        if self.host:
            try:
                await self._connection.ask("remove", self._name)
            except BadHost:
                if not await self._connection.answers():
                    raise
        if not keep_record:
            shutil.rmtree(self._folder.path, ignore_errors=True)

    async def _take_next_step(self, bundle: Bundle) -> None:
        connection = self._connection
        await connection.send_kit(bundle)
        answer = await connection.ask("follow", self._name)
        if answer["state"] == "running":
            self.progress = Progress.model_validate(answer["progress"])
            if time.monotonic() - self._checkpoint_fetched_at > _SECONDS_BETWEEN_CHECKPOINTS:
                await self._fetch_checkpoint(bundle)
        elif answer["state"] == "ended":
            await self._fetch_outputs(bundle, answer["reason"])
        else:
            if answer["state"] == "stopped":
                self._hosts.warn_once(f"a job on {self.host} was stopped", "it will resume there from its checkpoint")
            self.progress = Progress(stage=f"waiting for {self.host}")
            if await connection.prepare(bundle):
                await self._send(bundle)
                await self._hosts.launch(connection.host, self._name, bundle)

    async def _send(self, bundle: Bundle) -> None:
        connection = self._connection
        if bundle.weights_folder:
            await connection.send_weights(self._name, bundle.weights_folder)
        if (checkpoint := self._checkpoint_in_home(bundle)) and checkpoint.exists():
            await connection.send_checkpoint(self._name, checkpoint)
        await connection.send_bundle(self._name, bundle, "receive_bundle", self._name)

    async def _fetch_outputs(self, bundle: Bundle | None, reason: str) -> None:
        """Fetch into a draft, so that a second fetch of the same job never disturbs outputs that are being read."""
        with tempfile.TemporaryDirectory(dir=self._folder.path, ignore_cleanup_errors=True) as scratch:
            draft = JobFolder(Path(scratch))
            await self._connection.fetch(self._name, draft)
            if not draft.result.exists():
                await self._fetch_checkpoint(bundle)
            if self.has_ended:
                return
            shutil.rmtree(self._folder.outputs, ignore_errors=True)
            for path in list(draft.path.iterdir()):
                path.replace(self._folder.path / path.name)
            write_atomically(self._fetched, reason)

    async def _fetch_checkpoint(self, bundle: Bundle | None) -> None:
        self._checkpoint_fetched_at = time.monotonic()
        if not (checkpoint := self._checkpoint_in_home(bundle)):
            return
        try:
            with tempfile.TemporaryDirectory(dir=self._folder.path) as scratch:
                draft = Path(scratch, checkpoint.name)
                if await self._connection.fetch_checkpoint(self._name, draft):
                    checkpoint.parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(checkpoint)
        except (OSError, BadHost) as error:  # A copy that fails must not harm the job.
            log.info("checkpoint_not_fetched", job=self._name, cause=describe(error))

    def _checkpoint_in_home(self, bundle: Bundle | None) -> Path | None:
        if bundle is None or bundle.checkpoint_folder is None:
            return None
        return bundle.checkpoint_folder / self._folder.checkpoint.name

    async def _give_up_unless_offline(self, error: Exception) -> None:
        """End the job as the host's fault, unless it may be this machine that has no network."""
        if await self._hosts.another_answers(self._connection.host) or await self._connection.answers():
            write_atomically(self._fetched, f"it failed for {self._config.lost_minutes:g} minutes: {describe(error)}")
