"""The base class of the two back ends, which call Runpod through its REST API and through its SDK."""

import re
from abc import abstractmethod
from pathlib import Path

from trainwright import redact
from trainwright_fleet import Machine, NoStock, Pod, PodBackend, Refused, Rung, SshAccess, Throttled, hub_token
from trainwright_runpod.config import RunpodConfig, account_key

SSH_PORT = "22/tcp"
_LOOKS_LIKE_A_SECRET = re.compile(r"[\w+/=]{60,}")


class RunpodBackend(PodBackend):
    """Gives each new pod its SSH keys and its watchdog. A subclass makes the calls to Runpod."""

    def __init__(self, config: RunpodConfig, folder: Path) -> None:
        self.config = config
        self.key = account_key()
        token = hub_token(config.send_hf_token)
        self.ssh = SshAccess(folder / "keys", python=config.python, user=config.ssh_user, hf_token=token)

    @abstractmethod
    async def deploy(self, name: str, rung: Rung, environment: dict[str, str]) -> Pod:
        """Ask Runpod once for a pod with these environment variables."""

    async def create(self, name: str, rung: Rung) -> Pod:
        environment = self.ssh.environment(name, 60 * self.config.hold_minutes, self._requests_that_end_a_pod())
        try:
            return await self.deploy(name, rung, environment)
        except (NoStock, Refused, Throttled):
            self.ssh.forget(name)
            raise

    def _requests_that_end_a_pod(self) -> list[dict[str, object]]:
        """Runpod gives each pod its own key. Reports differ on what that key may do, so the pod tries every way."""
        pod_url, graphql_url = f"{self.config.base_url}/v2/pods/$RUNPOD_POD_ID", f"{self.config.base_url}/graphql"
        terminate = {"query": 'mutation { podTerminate(input: { podId: "$RUNPOD_POD_ID" }) }'}
        stop = {"query": 'mutation { podStop(input: { podId: "$RUNPOD_POD_ID" }) { id } }'}
        requests: list[dict[str, object]] = [
            {"method": "DELETE", "url": pod_url},
            {"method": "POST", "url": graphql_url, "json": terminate},
            {"method": "POST", "url": f"{pod_url}/action", "json": {"action": "stop"}, "last_resort": True},
            {"method": "POST", "url": graphql_url, "json": stop, "last_resort": True},
        ]
        return [request | {"headers": {"Authorization": "Bearer $RUNPOD_API_KEY"}} for request in requests]

    async def connect(self, pod: Pod) -> Machine:
        return await self.ssh.connect(pod)

    def sanitize(self, text: object) -> str:
        """Make Runpod's text safe for an error message. That text can echo a request, and with it a pod's keys."""
        one_line = " ".join(str(text).split())
        return _LOOKS_LIKE_A_SECRET.sub("[secret]", redact(one_line, self.key))[:300]
