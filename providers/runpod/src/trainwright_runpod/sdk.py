"""The back end that calls Runpod through its `runpod` package, which uses the GraphQL API."""

import asyncio
import importlib
import importlib.util
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainwright import ConfigError, InfrastructureFault
from trainwright_fleet import NoStock, Offer, Pod, Refused, Rung
from trainwright_runpod.backend import SSH_PORT, RunpodBackend
from trainwright_runpod.config import RunpodConfig

_CUDA_VERSIONS = ("12.4", "12.5", "12.6", "12.7", "12.8", "12.9", "13.0", "13.1", "13.2", "13.3")
_NO_STOCK = re.compile("no longer any instances|no instances|does not have the resources|not enough free GPUs", re.I)
_REFUSAL = re.compile("balance|insufficient funds|unauthorized", re.I)


class SdkBackend(RunpodBackend):
    def __init__(self, config: RunpodConfig, folder: Path) -> None:
        super().__init__(config, folder)
        if not importlib.util.find_spec("runpod"):
            raise ConfigError('provider.api = "sdk" needs Runpod\'s package: pip install runpod')

    async def offers(self, rungs: Sequence[Rung]) -> Sequence[Offer]:
        known = {gpu["id"] for gpu in await self._call("get_gpus")}
        gpus = [await self._call("get_gpu", name) for name in known & {rung.gpu for rung in rungs}]
        return [
            Offer(gpu=gpu["id"], cloud=cloud, usd_per_gpu_hour=gpu[f"{cloud}Price"], memory_gb=gpu["memoryInGb"])
            for gpu in gpus
            for cloud in ("secure", "community")
            if gpu[f"{cloud}Cloud"] and gpu[f"{cloud}Price"]
        ]

    async def deploy(self, name: str, rung: Rung, environment: dict[str, str]) -> Pod:
        # The package puts values into its query without escaping them. That is safe here, because the config's
        # patterns and the environment's Base64 allow no character that would need escaping.
        min_cuda = self.config.min_cuda
        newer_cuda = [version for version in _CUDA_VERSIONS if _parse_version(version) > _parse_version(min_cuda)]
        pod = await self._call(
            "create_pod",
            name,
            image_name=self.config.image,
            gpu_type_id=rung.gpu,
            gpu_count=rung.count,
            cloud_type=rung.cloud.upper(),
            container_disk_in_gb=self.config.disk_gb,
            docker_args=self.ssh.command,
            ports=SSH_PORT,
            env=environment,
            allowed_cuda_versions=[min_cuda, *newer_cuda],
        )
        return Pod(id=pod["id"], name=name)

    async def list(self) -> Sequence[Pod]:
        return [_parse_pod(pod) for pod in await self._call("get_pods") if pod["desiredStatus"] != "TERMINATED"]

    async def delete(self, id: str) -> None:
        # The package returns normally after a 429. The next listing then still shows the pod, so the fleet asks again.
        await self._call("terminate_pod", id)

    async def _call(self, function: str, *arguments: Any, **options: Any) -> Any:
        def call() -> Any:
            handlers = list(logging.root.handlers)
            runpod: Any = importlib.import_module("runpod")
            logging.root.handlers[:] = handlers  # Importing the package adds a handler.
            runpod.api_key = self.key
            os.environ["RUNPOD_API_BASE_URL"] = self.config.base_url
            return getattr(runpod, function)(*arguments, **options)

        try:
            return await asyncio.to_thread(call)
        except Exception as error:
            # The cause is never chained, because a QueryError holds the query, and the query holds a pod's keys.
            detail = self.sanitize(error)
            message = f"Runpod's {function} failed: {type(error).__name__}: {detail}"
            if _NO_STOCK.search(detail):
                raise NoStock(message) from None
            if _REFUSAL.search(detail):
                raise Refused(message) from None
            raise InfrastructureFault(message) from None


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _parse_pod(pod: dict[str, Any]) -> Pod:
    ports = (pod.get("runtime") or {}).get("ports") or ()
    ssh = next((port for port in ports if port["privatePort"] == 22 and port["isIpPublic"]), None)
    address = (ssh["ip"], ssh["publicPort"]) if ssh else None
    stopped = pod["desiredStatus"] in ("EXITED", "DEAD")
    return Pod(id=pod["id"], name=pod["name"], usd_per_hour=pod["costPerHr"], address=address, stopped=stopped)
