"""Pods that are reached over SSH. asyncssh is imported only here, and only when it is used."""

import asyncio
import base64
import json
import os
import shlex
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from trainwright.disk import write_atomically
from trainwright.jobs.bundle import Bundle
from trainwright.jobs.folder import JobFolder
from trainwright.jobs.result import Progress
from trainwright_fleet.backend import BadHost, Machine, Pod
from trainwright_fleet.kit import Kit, pack_kit, unpack_outputs
from trainwright_fleet.remote.station import BAD_HOST

_CALL_SECONDS, _FETCH_SECONDS = 120, 1800
_STATION = '"$TRAINWRIGHT_POD/station.pyz"'


class SshAccess:
    """The keys of one home's pods. A pod's host key is made here, so it is pinned before the first connection."""

    command = (
        "python3 -c 'import base64,os,sys,zlib;exec(zlib.decompress(base64.b64decode(os.environ[sys.argv[1]])))'"
        " TRAINWRIGHT_WATCHDOG"
    )
    """The container's command. The image needs python3 with pip, and sshd. Port 22 must be reachable."""

    def __init__(self, folder: Path, *, python: str | None = None, user: str = "root") -> None:
        self._folder, self._python, self._user = folder, python, user

    def environment(self, name: str, hold_seconds: float, self_delete: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """The variables for a new pod. No value needs escaping.

        `self_delete` lists the HTTP requests with which it deletes itself, each with `method`, `url`, `headers` and
        perhaps `json`. In them, $NAME is the pod's own variable.
        """
        import asyncssh

        host_key, public = asyncssh.generate_private_key("ssh-ed25519"), self._client_key().export_public_key().decode()
        write_atomically(self._folder / f"{name}.pub", host_key.export_public_key().decode())
        plan = {"host_key": host_key.export_private_key().decode(), "client_key": public}
        plan_json = json.dumps({**plan, "hold_seconds": hold_seconds, "self_delete": self_delete})
        source = (resources.files(__package__) / "remote/watchdog.py").read_bytes()
        return {
            "TRAINWRIGHT_WATCHDOG": base64.b64encode(zlib.compress(source)).decode(),
            "TRAINWRIGHT_PLAN": base64.b64encode(plan_json.encode()).decode(),
            **dict.fromkeys(("PUBLIC_KEY", "SSH_PUBLIC_KEY"), public.strip()),
        }

    def forget(self, name: str) -> None:
        """For a pod that was not made."""
        (self._folder / f"{name}.pub").unlink(missing_ok=True)

    async def connect(self, pod: Pod) -> Machine:
        import asyncssh

        assert pod.address
        try:
            connection = await asyncssh.connect(
                *pod.address,
                username=self._user,
                client_keys=[self._client_key()],
                known_hosts=([asyncssh.read_public_key(self._folder / f"{pod.name}.pub")], [], []),
                config=None,
                agent_path=None,
                connect_timeout=30,
                keepalive_interval=15,
            )
        except asyncssh.HostKeyNotVerifiable:
            raise BadHost("its SSH host key is not the one that it was given") from None
        return _SshMachine(connection, self._python)

    def _client_key(self) -> Any:
        import asyncssh

        if not (path := self._folder / "client").exists():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder) as draft:  # Only its owner can read it.
                draft.write(asyncssh.generate_private_key("ssh-ed25519").export_private_key())
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        return asyncssh.read_private_key(path)


class _SshMachine(Machine):
    def __init__(self, connection: Any, python: str | None) -> None:
        self._connection, self._python = connection, python
        self._sent: set[str] = set()

    async def prepare(self, bundle: Bundle) -> bool:
        return bool(json.loads(await self._station(await self._send(bundle), "prepare")))

    async def start(self, key: str, bundle: Bundle, seconds: float) -> None:
        await self._station(
            await self._send(bundle), "start", key, str(seconds), input=bundle.model_dump_json().encode()
        )

    async def poll(self, key: str) -> Progress | None:
        progress = json.loads(await self._station(_STATION, "poll", key))
        return Progress.model_validate(progress) if progress else None

    async def fetch(self, key: str, folder: JobFolder) -> None:
        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
            archive = Path(scratch, "outputs.tar")
            await self._station(_STATION, "pack", key, stdout=str(archive), timeout=_FETCH_SECONDS)
            await asyncio.to_thread(unpack_outputs, archive, folder)

    async def stop(self) -> None:
        await self._station(_STATION, "stop")

    async def close(self) -> None:
        self._connection.abort()

    async def _send(self, bundle: Bundle) -> str:
        """The kit's path there. The latest kit also serves the commands that need no particular one."""
        kit: Kit = await asyncio.to_thread(pack_kit, bundle, self._python)
        path = f'"$TRAINWRIGHT_POD/{kit.name}"'
        if kit.name not in self._sent:
            whole = f'[ "$(wc -c < {path}.part)" -eq {len(kit.content)} ]'
            place = f"cat > {path}.part && {whole} && mv {path}.part {path} && ln -sf {kit.name} {_STATION}"
            await self._run(place, input=kit.content)
            self._sent.add(kit.name)
        return path

    async def _station(self, kit: str, *arguments: str, **options: Any) -> bytes:
        missing = f"[ -e {kit} ] || {{ echo its container restarted >&2; exit {BAD_HOST}; }}"
        return await self._run(f'{missing}; python3 {kit} "$TRAINWRIGHT_POD" {shlex.join(arguments)}', **options)

    async def _run(self, command: str, timeout: float = _CALL_SECONDS, **options: Any) -> bytes:
        async with asyncio.timeout(timeout):
            done = await self._connection.run(command, encoding=None, **options)
        if done.exit_status != 0:
            lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.exit_status}"]
            raise (BadHost if done.exit_status == BAD_HOST else ConnectionError)(lines[-1][:600])
        return bytes(done.stdout or b"")
