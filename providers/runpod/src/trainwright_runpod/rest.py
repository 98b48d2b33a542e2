"""The back end that calls version 2 of Runpod's REST API."""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import httpx
import urllib3

from trainwright import InfrastructureFault
from trainwright_fleet import NoStock, Offer, Pod, Refused, Rung, Throttled
from trainwright_runpod.backend import SSH_PORT, RunpodBackend

REQUEST_SECONDS = 60.0
_MAX_PAGES = 1000
_DEFAULT_RETRY_SECONDS = 30
_REFUSED_STATUSES = (401, 402, 403, 422)


class RestBackend(RunpodBackend):
    _client: httpx.AsyncClient | None = None

    async def offers(self, rungs: Sequence[Rung]) -> Sequence[Offer]:
        return [
            Offer(gpu=gpu["id"], cloud=cloud, usd_per_gpu_hour=gpu["price"][cloud], memory_gb=gpu["memory"])
            for gpu in (await self._call("GET", "/v2/catalog/gpus"))["gpus"]
            for cloud in ("secure", "community")
            if gpu[cloud] and gpu["price"][cloud]
        ]

    async def has_stock(self, rung: Rung) -> bool | None:
        query = {"include": "AVAILABILITY", "product": "POD", "count": rung.count, "cloud": rung.cloud.upper()}
        catalog = await self._call("GET", "/v2/catalog/gpus", params=query | {"minCudaVersion": self.config.min_cuda})
        level = next((gpu.get("availability") for gpu in catalog["gpus"] if gpu["id"] == rung.gpu), "NONE")
        return None if level is None else level != "NONE"

    async def deploy(self, name: str, rung: Rung, environment: dict[str, str]) -> Pod:
        body = {
            "name": name,
            "image": self.config.image,
            "args": self.ssh.command,
            "env": environment,
            "ports": [SSH_PORT],
            "disk": self.config.disk_gb,
            "cloud": rung.cloud.upper(),
            "gpu": {"id": rung.gpu, "count": rung.count, "minCudaVersion": self.config.min_cuda},
        }
        # A 400 means an invalid request or no stock, and only its wording differs. A 403 means no access to this GPU.
        return _parse_pod(await self._call("POST", "/v2/pods", no_stock=(400, 403, 404), json=body))

    async def list(self) -> Sequence[Pod]:
        pods: list[Pod] = []
        query: dict[str, str] = {}
        for _ in range(_MAX_PAGES):
            page = await self._call("GET", "/v2/pods", params=query)
            pods += [_parse_pod(pod) for pod in page["pods"] if pod["status"] != "TERMINATED"]
            pagination = page.get("pagination") or {}
            if not pagination.get("hasNextPage"):
                return tuple(pods)
            query = {"cursor": pagination["nextCursor"]}
        raise InfrastructureFault(f"Runpod's list of pods did not end within {_MAX_PAGES} pages")

    async def delete(self, id: str) -> None:
        await self._call("DELETE", f"/v2/pods/{quote(id, safe='')}")

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def _call(self, method: str, path: str, no_stock: Sequence[int] = (), **request: Any) -> Any:
        """Make a request and return the JSON of its reply. The statuses in `no_stock` raise NoStock."""
        if self._client is None:
            headers = {"Authorization": f"Bearer {self.key}"}
            self._client = httpx.AsyncClient(base_url=self.config.base_url, headers=headers, timeout=None)
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                reply = await self._client.request(method, path, **request)
        except (httpx.HTTPError, TimeoutError) as error:
            raise InfrastructureFault(f"Runpod did not answer: {self.sanitize(repr(error))}") from None
        status = reply.status_code
        if method == "DELETE" and (reply.is_success or status == 404):
            return None
        if reply.is_success:
            return reply.json()
        if status == 429:
            raise Throttled(_retry_seconds(reply))
        message = f"Runpod answered {status}: {self.sanitize(_error_detail(reply))}"
        if status in no_stock:
            raise NoStock(message)
        if status in _REFUSED_STATUSES:
            raise Refused(message)
        raise InfrastructureFault(message)


def _retry_seconds(reply: httpx.Response) -> float:
    """Return the wait that `Retry-After` asks for, or a default if the header is missing or invalid."""
    try:
        return urllib3.Retry().parse_retry_after(reply.headers.get("Retry-After", ""))
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return _DEFAULT_RETRY_SECONDS


def _error_detail(reply: httpx.Response) -> str:
    try:
        problem = reply.json()
        return "; ".join([problem["detail"], *problem.get("errors", ())])
    except (ValueError, LookupError, TypeError):
        return reply.text


def _parse_pod(pod: dict[str, Any]) -> Pod:
    direct = (pod.get("ssh") or {}).get("direct")  # Runpod's SSH proxy supports only interactive shells.
    return Pod(
        id=pod["id"],
        name=pod["name"],
        usd_per_hour=pod.get("cost"),
        address=(direct["host"], direct["port"]) if direct else None,
        stopped=pod["status"] in ("EXITED", "ERROR"),
    )
