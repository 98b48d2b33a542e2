"""Installs the code on the hosts, and finds one that has free devices for a job."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from trainwright import Bundle, Check, InfrastructureFault, get_logger, gpu_is_large_enough
from trainwright_fleet import BadHost
from trainwright_ssh.config import SshConfig
from trainwright_ssh.connection import Connection

_RETRY_UNUSABLE_SECONDS = 600
_RETRY_SILENT_SECONDS = 30

log = get_logger("ssh")


class Hosts:
    """The configured hosts, and what this process has learnt about them."""

    def __init__(self, config: SshConfig, hf_token: str | None) -> None:
        self._config = config
        self._hf_token = hf_token
        self._connections: dict[str, Connection] = {}
        self._failures: dict[str, tuple[float, Exception]] = {}
        """Why a host cannot be used, and when it will be tried again."""
        self._have_answered: set[str] = set()
        self._warnings: set[str] = set()

    def connection(self, host: str) -> Connection:
        if host not in self._connections:
            self._connections[host] = Connection(host, self._config, self._hf_token)
        return self._connections[host]

    async def close(self) -> None:
        for connection in self._connections.values():
            await connection.close()

    async def with_room_for(self, bundle: Bundle) -> str | None:
        """Return a host that is ready and has free devices for the job, or None if the job has to wait.

        Raises InfrastructureFault if waiting cannot help.
        """
        hosts = self._config.hosts
        answers = await asyncio.gather(*(self._has_room(host, bundle) for host in hosts))
        problems = {host: answer for host, answer in zip(hosts, answers, strict=True) if isinstance(answer, Exception)}
        # A host that has answered before may be rebooting, or this machine may have lost its network.
        hopeless = [host for host, error in problems.items() if _is_permanent(error) or host not in self._have_answered]
        if len(hopeless) == len(answers):
            self._failures.clear()
            reasons = "; ".join(f"{host}: {describe(error)}" for host, error in problems.items())
            raise InfrastructureFault(f"no host can run {bundle.task.name}. {reasons}")
        for host, error in problems.items():
            self.warn_once(f"the host {host} is not being used", describe(error))
        return next((host for host, answer in zip(hosts, answers, strict=True) if answer is True), None)

    async def launch(self, host: str, key: str, bundle: Bundle) -> bool:
        """Start a job that the host has received, and return whether its devices were free."""
        connection, config = self.connection(host), self._config
        devices, count = await self._suitable_devices(host, bundle)
        seconds = bundle.task.limits.train_seconds + 60 * config.overhead_minutes
        arguments = (key, seconds, config.cpu_jobs, count, *(device["name"] for device in devices))
        return bool(await connection.ask("launch", *map(str, arguments), kit=await connection.send_kit(bundle)))

    async def another_answers(self, host: str) -> bool:
        """Return whether any other host can be reached, which shows that this machine's own network works."""
        others = [self.connection(other).answers() for other in self._config.hosts if other != host]
        return any(await asyncio.gather(*others))

    async def diagnose(self, host: str, bundles: Sequence[Bundle]) -> Check:
        """Install the code on a host, and say whether it passes its preflight and has devices for the jobs."""
        try:
            for bundle in bundles:
                devices, count = await self._suitable_devices(host, bundle)
                for request in (bundle, bundle.model_copy(update={"trainer": None})):  # Evaluations have their own kit.
                    while not await self._is_installed(host, request):
                        await asyncio.sleep(self._config.poll_seconds)
        except (InfrastructureFault, OSError) as error:
            return Check(f"host {host}", False, describe(error))
        free = sum(device["free"] for device in devices)
        detail = f"its sandbox, disk and libraries work, and it has room for {free // count} of {len(devices) // count}"
        return Check(f"host {host}", True, f"{detail} jobs now")

    def avoid(self, host: str, error: Exception) -> None:
        """Give a host that has failed no new job for a while."""
        seconds = _RETRY_UNUSABLE_SECONDS if _is_permanent(error) else _RETRY_SILENT_SECONDS
        self._failures[host] = (time.monotonic() + seconds, error)

    def warn_once(self, event: str, cause: str) -> None:
        if event not in self._warnings:
            self._warnings.add(event)
            log.warning(event, cause=cause)

    async def _has_room(self, host: str, bundle: Bundle) -> bool | Exception:
        until, failure = self._failures.get(host, (0.0, None))
        if failure and time.monotonic() < until:
            return failure
        try:
            devices, count = await self._suitable_devices(host, bundle)
            if not await self._is_installed(host, bundle):
                self.warn_once(f"waiting for {host}", "it is installing and checking the code, which happens once")
                return False
        except (BadHost, OSError) as error:
            self.avoid(host, error)
            return error
        except InfrastructureFault as error:  # The host may suit other jobs.
            return error
        return bool(sum(device["free"] for device in devices) >= count)

    async def _is_installed(self, host: str, bundle: Bundle) -> bool:
        connection = self.connection(host)
        try:
            return await connection.prepare(bundle)
        except BadHost:  # Unlike a rented pod, this machine is kept, and its owner may repair it.
            await connection.ask("forget_failure", kit=await connection.send_kit(bundle))
            raise

    async def _suitable_devices(self, host: str, bundle: Bundle) -> tuple[list[Mapping[str, Any]], int]:
        """Return the host's devices that suit a job, and how many it takes. Raises InfrastructureFault if too few."""
        connection = self.connection(host)
        devices = await connection.ask("devices", str(self._config.cpu_jobs), kit=await connection.send_kit(bundle))
        self._have_answered.add(host)
        gpus = [device for device in devices if device["memory_gb"] is not None]
        if not gpus and not bundle.task.limits.gpu_memory_gb:
            return devices, 1
        needed_gb = bundle.least_gpu_memory_gb
        suitable = [gpu for gpu in gpus if gpu_is_large_enough(gpu["memory_gb"], needed_gb)]
        if len(suitable) < bundle.gpus:
            needs = f"{bundle.task.name} needs {bundle.gpus} GPUs of {needed_gb:g} GB"
            raise InfrastructureFault(f"{needs}, and it has {len(suitable)}: use a larger host")
        return suitable, bundle.gpus


def describe(error: Exception) -> str:
    return str(error) or "it did not answer in time"


def _is_permanent(error: Exception) -> bool:
    return isinstance(error, InfrastructureFault)
