"""Connects to pods over SSH. asyncssh is an optional dependency, so it is imported only when it is used."""

import base64
import json
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from trainwright import write_atomically
from trainwright_fleet.backend import BadHost, Machine, Pod
from trainwright_fleet.kit_machine import KitMachine


class SshAccess:
    """Keeps the SSH keys of one home's pods in `folder`, and connects to those pods as `user`.

    Each pod's host key is generated here, so it is pinned before the first connection. `python` is passed to
    `pack_kit`, and `hf_token` is given to each job.
    """

    command = (
        "python3 -c 'import base64,os,sys,zlib;exec(zlib.decompress(base64.b64decode(os.environ[sys.argv[1]])))'"
        " TRAINWRIGHT_WATCHDOG"
    )
    """The container's command. The image needs python3 with pip, and sshd. Port 22 must be reachable."""

    def __init__(
        self, folder: Path, *, python: str | None = None, user: str = "root", hf_token: str | None = None
    ) -> None:
        self._hf_token = hf_token
        self._folder = folder
        self._python = python
        self._user = user

    def environment(self, name: str, hold_seconds: float, self_delete: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """Generate a host key for a new pod, and return the pod's environment variables. No value needs escaping.

        The pod deletes itself once it has had no job and no call for `hold_seconds`. `self_delete` lists the HTTP
        requests with which it does so. Each has `method`, `url`, `headers` and optionally `json`, in which $NAME stands
        for one of the pod's own environment variables. A request with `last_resort` is sent only if the others have
        failed, or have had no effect.
        """
        import asyncssh

        host_key = asyncssh.generate_private_key("ssh-ed25519")
        client_public_key = self._client_key().export_public_key().decode()
        write_atomically(self._host_key_path(name), host_key.export_public_key().decode())
        plan = {
            "host_key": host_key.export_private_key().decode(),
            "client_key": client_public_key,
            "hold_seconds": hold_seconds,
            "self_delete": self_delete,
        }
        watchdog = (resources.files(__package__) / "remote/watchdog.py").read_bytes()
        return {
            "TRAINWRIGHT_WATCHDOG": base64.b64encode(zlib.compress(watchdog)).decode(),
            "TRAINWRIGHT_PLAN": base64.b64encode(json.dumps(plan).encode()).decode(),
            "PUBLIC_KEY": client_public_key.strip(),
            "SSH_PUBLIC_KEY": client_public_key.strip(),
        }

    def forget(self, name: str) -> None:
        """Delete the host key of a pod that was not created."""
        self._host_key_path(name).unlink(missing_ok=True)

    async def connect(self, pod: Pod) -> Machine:
        """Connect to a pod that has an address. Raises BadHost if the pod presents another host key."""
        import asyncssh

        assert pod.address
        try:
            connection = await asyncssh.connect(
                *pod.address,
                username=self._user,
                client_keys=[self._client_key()],
                known_hosts=([asyncssh.read_public_key(self._host_key_path(pod.name))], [], []),
                config=None,
                agent_path=None,
                connect_timeout=30,
                keepalive_interval=15,
            )
        except asyncssh.HostKeyNotVerifiable:
            raise BadHost("the pod's SSH host key is not the one that it was given") from None
        return _PodMachine(connection, self._python, self._hf_token)

    def _host_key_path(self, name: str) -> Path:
        return self._folder / f"{name}.pub"

    def _client_key(self) -> Any:
        """Return the home's private key, generating it on first use."""
        import asyncssh

        path = self._folder / "client"
        if not path.exists():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder) as draft:  # Only the file's owner can read it.
                draft.write(asyncssh.generate_private_key("ssh-ed25519").export_private_key())
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        return asyncssh.read_private_key(path)


class _PodMachine(KitMachine):
    """Reaches a pod over one SSH connection."""

    def __init__(self, connection: Any, python: str | None, hf_token: str | None) -> None:
        super().__init__('"$TRAINWRIGHT_POD"', python, hf_token)
        self._connection = connection

    async def run_shell(
        self, command: str, stdin: bytes | Path, stdout: Path | None
    ) -> tuple[int | None, bytes, bytes]:
        streams: dict[str, Any] = {"stdin": str(stdin)} if isinstance(stdin, Path) else {"input": stdin}
        if stdout:
            streams["stdout"] = str(stdout)
        running = await self._connection.create_process(command, encoding=None, **streams)
        try:
            process = await running.wait()
        finally:
            running.close()
        return process.exit_status, bytes(process.stdout or b""), bytes(process.stderr)

    async def close(self) -> None:
        self._connection.abort()
