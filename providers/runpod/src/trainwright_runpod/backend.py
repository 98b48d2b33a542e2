"""The base class of the two back ends, which call Runpod through its REST API and through its SDK."""

import re
from abc import abstractmethod
from pathlib import Path

from trainwright import redact
from trainwright_fleet import Machine, NoStock, Pod, PodBackend, Refused, Rung, SshAccess, Throttled
from trainwright_runpod.config import RunpodConfig, account_key

SSH_PORT = "22/tcp"
_LOOKS_LIKE_A_SECRET = re.compile(r"[\w+/=]{60,}")


class RunpodBackend(PodBackend):
    """Gives each new pod its SSH keys and its watchdog. A subclass makes the calls to Runpod."""

    def __init__(self, config: RunpodConfig, folder: Path) -> None:
        self.config = config
        self.key = account_key()
        self.ssh = SshAccess(folder / "keys", python=config.python, user=config.ssh_user)

    @abstractmethod
    async def deploy(self, name: str, rung: Rung, environment: dict[str, str]) -> Pod:
        """Ask Runpod once for a pod with these environment variables."""

    async def create(self, name: str, rung: Rung) -> Pod:
        # Runpod gives each pod its own key. Reports differ on which API accepts that key, so the pod tries both.
        base = self.config.base_url
        headers = {"Authorization": "Bearer $RUNPOD_API_KEY"}
        mutation = {"query": 'mutation { podTerminate(input: { podId: "$RUNPOD_POD_ID" }) }'}
        self_delete = [
            {"method": "DELETE", "url": f"{base}/v2/pods/$RUNPOD_POD_ID", "headers": headers},
            {"method": "POST", "url": f"{base}/graphql", "headers": headers, "json": mutation},
        ]
        environment = self.ssh.environment(name, 60 * self.config.hold_minutes, self_delete)
        try:
            return await self.deploy(name, rung, environment)
        except (NoStock, Refused, Throttled):
            self.ssh.forget(name)
            raise

    async def connect(self, pod: Pod) -> Machine:
        return await self.ssh.connect(pod)

    def sanitize(self, text: object) -> str:
        """Make Runpod's text safe for an error message. That text can echo a request, and with it a pod's keys."""
        one_line = " ".join(str(text).split())
        return _LOOKS_LIKE_A_SECRET.sub("[secret]", redact(one_line, self.key))[:300]
